"""Triton reads TRITON_INTERPRET when it is imported, so these run in processes of their own."""

import pytest

from tests.backends.cuda import processes

pytest.importorskip("triton")
HERE = "tests/backends/triton"


def assert_pass_interpreted(*arguments):
    plugin = ("-p", "tests.backends.triton.quick_interpreter")
    processes.assert_tests_pass(*arguments, "--backend", "triton", *plugin, TRITON_INTERPRET="1")


def test_the_shared_suite_and_what_is_particular_to_these_kernels():
    assert_pass_interpreted("tests/ops", "tests/blocks", f"{HERE}/kernel_cases.py")


def test_a_small_bert_trains():
    pytest.importorskip("transformers")
    assert_pass_interpreted(f"{HERE}/bert_cases.py")
