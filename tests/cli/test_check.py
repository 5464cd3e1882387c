import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastformer as ff
from fastformer.backends import reference, tracing
from fastformer.bench import accuracy, machine
from fastformer.bench.attention import Attention, _Calls

CHECK = ("check", "--device", "cpu")


def test_every_op_passes_in_every_dtype(run):
    status, out, _ = run(*CHECK, "--json")
    rows = json.loads(out)["results"]
    assert [(row["name"], row["remark"]) for row in rows if row["status"] != "passed"] == []
    assert status == 0
    assert {backend for row in rows for backend in row["backends"]} == {"cpu"}
    assert len({(row["op"], row["dtype"]) for row in rows}) == len(reference.ops()) * 3


def test_a_crash_is_one_failed_row(run, monkeypatch):
    def crash(*_, **__):
        raise RuntimeError("the kernel would not launch")

    monkeypatch.setattr(ff, "feed_forward", crash)
    status, out, _ = run(*CHECK, "--dtype", "fp32", "feed_forward/silu", "unsmoothed")
    assert status == 1
    assert "- feed_forward/silu+dropout/fp32/67x48x203: the kernel would not launch" in out
    assert "2 passed, 1 failed" in out


@pytest.mark.hands_over
def test_it_holds_the_kernels_to_the_rule_where_auto_would_take_torch(run):
    _, out, _ = run(*CHECK, "--json", "--dtype", "fp32", "add_layer_norm/no-dropout")
    assert [row["backends"] for row in json.loads(out)["results"]] == [["cpu"]]


def test_a_card_without_bf16_is_asked_for_no_batched_bf16_product(monkeypatch):
    class LikeAP100(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.bmm.default and args[0].dtype == torch.bfloat16:
                raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
            return op(*args, **(kwargs or {}))

    monkeypatch.setattr(machine, "has_bf16", lambda device: False)
    with LikeAP100():
        assert Attention("", torch.bfloat16, 2, 2, 20, 8).check(torch.device("cpu")).passed


@pytest.mark.parametrize(("name", "bits"), [("sdpa", 8), ("triton", 16)])
def test_torchs_drop_rate_is_held_to_its_own_precision(monkeypatch, name, bits):
    """Flash attention keeps 230 of 256 for a rate of 0.1, which shows among 10⁹ draws."""

    def find_kept(*arguments, find=_Calls.find_kept):
        tracing.record("attention", name, "")
        return find(*arguments)

    def as_flash_attention(kept, eligible, *arguments, compare=accuracy.compare_drop_rate):
        return compare(10**9 * 230 // 256, 10**9, *arguments)

    monkeypatch.setattr(_Calls, "find_kept", find_kept)
    monkeypatch.setattr(accuracy, "compare_drop_rate", as_flash_attention)
    workload = Attention("", torch.float32, 1, 1, 8, 8, dropout_p=0.1)
    assert workload.check(torch.device("cpu")).passed == (bits == 8)
