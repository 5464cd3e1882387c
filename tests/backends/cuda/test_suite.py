"""The shared suite on the CUDA kernels, with no card. Each run has a process of its own."""

import pytest

from tests.backends.cuda import processes

pytestmark = pytest.mark.thorough
SUITE = ("tests/ops", "tests/blocks", "--backend", "cuda")
FP16 = "(fp16 or torch.float16)"  # the only dtype in which cards differ in their kernels


@pytest.mark.usefixtures("emulate", "pascal_compiler")
@pytest.mark.parametrize(
    ("architecture", "selection"),
    [("sm_60", ""), ("sm_75", f"core or {FP16}"), ("sm_80", "test_attention.py and fp16")],
    ids=["sm_60", "sm_75", "sm_80"],
)
def test_the_compiled_kernels(architecture, selection):
    processes.assert_tests_pass(*SUITE, "--ptx", architecture, "-k", selection)


@pytest.mark.parametrize(
    ("architecture", "order", "selection"),
    [(60, "forward", ""), (75, "reverse", f"attention and {FP16}")],
    ids=["sm_60", "sm_75"],
)
def test_the_emulator_runs_every_kernel(emulate, architecture, order, selection):
    emulate(architecture, order)
    processes.assert_tests_pass(*SUITE, "-m", "core", "-k", selection)
