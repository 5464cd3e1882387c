"""The shared suite on the emulator, in both thread orders and under AddressSanitizer.

Cards share their builds, so their runs follow one another in one test. Side by side, each would
compile the same kernels.
"""

import pytest

from tests.backends.cuda import processes

pytestmark = pytest.mark.usefixtures("emulate")
SUITE = ("tests/ops", "tests/blocks", "--backend", "cuda")
TENSOR_CORES = ("-k", "attention and (fp16 or torch.float16)")


def test_the_whole_suite(emulate):
    for architecture, order in ((60, "forward"), (75, "reverse")):
        emulate(architecture, order)
        processes.assert_tests_pass(*SUITE)


def test_its_core_under_the_sanitizer(emulate):
    """On a T4, every other kernel is the P100's."""
    sanitizer = processes.sanitizer_environment()
    for architecture, order, selection in ((60, "reverse", ()), (75, "forward", TENSOR_CORES)):
        emulate(architecture, order)
        processes.assert_tests_pass(*SUITE, "-m", "core", *selection, **sanitizer)


def test_the_attention_tile_that_only_later_cards_use(emulate):
    emulate(80, "forward")
    processes.assert_tests_pass("tests/ops/test_attention.py", *SUITE[2:], "-k", "fp16")
