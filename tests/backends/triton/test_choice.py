"""When the back end refuses a call, and when it leaves one to torch. The card is a stand-in."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fastformer.backends import choice, first_use, torch_cuda
from fastformer.backends import triton as backend
from fastformer.backends.interface import Kind
from tests.backends.cuda import processes

CARD = torch.device("cuda", 0)


def request(*features, dtype=torch.bfloat16, head_size=64, device=CARD):
    return Kind("attention", device, dtype, head_size, features)


@pytest.fixture(autouse=True)
def ampere(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(first_use, "refusal", lambda *arguments: None)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.10.0+git1a2b"))
    for name in ("_card_refusal", "_triton_refusal"):
        monkeypatch.setattr(backend, name, getattr(backend, name).__wrapped__)


def test_importing_the_back_end_does_not_import_triton():
    code = "import sys, fastformer.backends.triton; sys.exit('triton' in sys.modules)"
    assert processes.finish(processes.start("-c", code)) == (0, "")


@pytest.mark.parametrize(
    ("module", "reason"),
    [(None, "pip install triton"), (SimpleNamespace(__version__="3.5.1"), "3.5.1 is too old")],
)
def test_a_missing_or_old_triton_is_refused(monkeypatch, module, reason):
    monkeypatch.setitem(sys.modules, "triton", module)
    assert reason in backend.BACKEND.refusal(request())


def test_an_old_card_is_refused_and_left_to_the_next_back_end(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "not sm_75" in backend.BACKEND.refusal(request())
    assert backend.BACKEND.deferral(request()) is None


def test_rocm_and_other_devices_are_refused(monkeypatch):
    assert "mps" in backend.BACKEND.refusal(request(device=torch.device("mps")))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "ROCm" in backend.BACKEND.refusal(request())


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(backend, "_module", lambda name: SimpleNamespace(INTERPRETED=False))
    assert "TRITON_INTERPRET=1" in backend.BACKEND.refusal(request(device=torch.device("cpu")))


def test_the_first_use_check_has_the_last_word(monkeypatch):
    monkeypatch.setattr(first_use, "refusal", lambda *arguments: arguments)
    assert backend.BACKEND.refusal(request()) == ("triton", backend.BACKEND, request())


@pytest.mark.parametrize(
    ("call", "precision", "expected"),
    [
        (request(), "ieee", "sdpa"),
        (request("dropout", "causal", "grouped"), "ieee", "sdpa"),
        (request(head_size=256), "ieee", "triton"),
        (request("mask"), "ieee", "triton"),
        (request("bias", "bias_grad"), "ieee", "triton"),
        (request(dtype=torch.float32), "ieee", "sdpa"),
        (request(dtype=torch.float32), "tf32", "triton"),
        (request("grouped", dtype=torch.float32), "ieee", "triton"),
    ],
)
def test_auto_leaves_plain_calls_to_torch(set_precision, call, precision, expected):
    set_precision(precision)
    assert choice.choose("auto", None, True, *call)[0] == expected
    assert choice.choose("auto", None, False, *call)[0] == "triton"


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_is_read_from_the_only_switch_of_torch_2_8(monkeypatch, allowed):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_tf32=allowed))
    assert torch_cuda.allows_tf32() == allowed
