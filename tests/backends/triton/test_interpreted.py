"""The Triton kernels with no card: their source in Triton's interpreter, and their PTX in ours.

Triton reads TRITON_INTERPRET when it is imported, so each run has a process of its own.
"""

import pytest

from tests.backends.cuda import processes

pytest.importorskip("triton")
pytestmark = pytest.mark.thorough
HERE, SUITE = "tests/backends/triton", ("tests/ops", "tests/blocks")


def assert_pass_interpreted(*arguments):
    processes.assert_tests_pass(*arguments, "--backend", "triton", TRITON_INTERPRET="1")


@pytest.mark.exhaustive
def test_the_shared_suite():
    assert_pass_interpreted(*SUITE)


def test_what_is_particular_to_these_kernels():
    assert_pass_interpreted(f"{HERE}/kernel_cases.py")


@pytest.mark.usefixtures("compiler")
def test_the_code_for_hopper_in_bf16():
    selection = ("-m", "core", "-k", "bf16 or bfloat16 or adam")  # which is always fp32
    processes.assert_tests_pass(*SUITE, *selection, "--backend", "triton", "--ptx", "sm_90")


def test_a_small_bert_trains():
    pytest.importorskip("transformers")
    assert_pass_interpreted(f"{HERE}/bert_cases.py", "-k", "padded")


@pytest.mark.usefixtures("compiler")
def test_a_small_bert_trains_without_padding():
    """Its twenty steps take less time to compile and run than Triton takes to interpret them."""
    pytest.importorskip("transformers")
    selection = (f"{HERE}/bert_cases.py", "-k", "packed")
    processes.assert_tests_pass(*selection, "--backend", "triton", "--ptx", "sm_80")
