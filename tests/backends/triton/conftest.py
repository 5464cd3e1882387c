import pytest
import torch


@pytest.fixture
def compiler():
    triton = pytest.importorskip("triton")
    if triton.knobs.runtime.interpret:
        pytest.skip("Triton compiles nothing while TRITON_INTERPRET=1 is set")


@pytest.fixture
def set_precision():
    """Sets torch's fp32 products to "ieee" or "tf32" for the test."""
    settings = torch.backends.cuda.matmul
    is_new = hasattr(settings, "fp32_precision")
    name = "fp32_precision" if is_new else "allow_tf32"
    before = getattr(settings, name)
    yield lambda precision: setattr(settings, name, precision if is_new else precision == "tf32")
    setattr(settings, name, before)
