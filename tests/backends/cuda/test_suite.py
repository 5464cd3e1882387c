"""The shared suite on the CUDA kernels, with no card. Each run has a process of its own."""

import pytest

from tests.backends.cuda import processes

pytestmark, exhaustive = pytest.mark.thorough, pytest.mark.exhaustive
SUITE = ("tests/ops", "tests/blocks", "--backend", "cuda")
FP16 = "(fp16 or torch.float16)"  # the only dtype in which cards differ in their kernels


@pytest.mark.usefixtures("emulate", "pascal_compiler")
@pytest.mark.parametrize(
    ("architecture", "marker", "selection"),
    [
        pytest.param("sm_60", "core", "", id="sm_60-core"),
        pytest.param("sm_75", "core", FP16, id="sm_75-core-fp16"),
        pytest.param("sm_60", "not core", "", id="sm_60-rest", marks=exhaustive),
        pytest.param("sm_75", "", f"core or {FP16}", id="sm_75", marks=exhaustive),
        pytest.param("sm_80", "", "test_attention.py and fp16", id="sm_80", marks=exhaustive),
    ],
)
def test_the_compiled_kernels(architecture, marker, selection):
    processes.assert_tests_pass(*SUITE, "--ptx", architecture, "-m", marker, "-k", selection)


@pytest.mark.parametrize(
    ("architecture", "order", "selection"),
    [pytest.param(60, "forward", "", marks=exhaustive), (75, "reverse", f"attention and {FP16}")],
    ids=["sm_60", "sm_75"],
)
def test_the_emulator_runs_every_kernel(emulate, architecture, order, selection):
    emulate(architecture, order)
    processes.assert_tests_pass(*SUITE, "-m", "core", "-k", selection)
