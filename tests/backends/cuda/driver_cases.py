"""Run by test_driver.py, in a process where NVIDIA's real bindings find fake_driver.cpp."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastformer.backends.cuda import driver, launch, nvrtc
from tests.backends.cuda import probes
from tests.backends.cuda.probes import ProbeParams, probe

FAKE = ctypes.CDLL("libcuda.so.1")
FAILING = (ctypes.c_char * 64).in_dll(FAKE, "fake_failing")
LAUNCH = (ctypes.c_longlong * 9).in_dll(FAKE, "fake_launch")
LOADS = ctypes.c_int.in_dll(FAKE, "fake_loads")
STREAMS = {0: 0, 1: 0x7F12_3456_7000}  # the default stream, and a side stream
HANDLES = {0: 1, 1: STREAMS[1]}  # 1 is CU_STREAM_LEGACY
VARIANT = probe("write_shared", threads=96)
LARGE = probe("write_shared", shared_bytes=64 * 1024)


@pytest.fixture(autouse=True)
def two_cards(monkeypatch):
    monkeypatch.setattr(launch, "_properties", lambda device: (75, 40))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", STREAMS.get, raising=False)
    driver._functions.clear()
    driver._primary_context.cache_clear()
    FAILING.value, LOADS.value = b"", 0
    yield
    assert (FAKE.fake_current_card(), FAKE.fake_capture_mode()) == (-1, 0)


def run(card, variant=VARIANT, grid=(1,)):
    params = ProbeParams(0x7F00_0000_0010, None, -3)
    probes.launch(variant, torch.device("cuda", card), grid, params)
    return params


@pytest.mark.parametrize("card", [0, 1])
def test_a_launch_arrives_whole_from_a_thread_with_no_context(card):
    params = run(card, grid=(2**31 - 1, 65535))
    assert list(LAUNCH) == [card, 2**31 - 1, 65535, 1, 96, 1, 1, 512, HANDLES[card]]
    assert bytes(ProbeParams.in_dll(FAKE, "fake_params")) == bytes(params)
    name = (ctypes.c_char * 128).in_dll(FAKE, "fake_function").value
    assert name == b"probe_write_shared"
    assert b"\0" + name + b"\0" in nvrtc.build(VARIANT, 75).cubin


def test_the_current_card_stays_current():
    def on_card_0():
        run(1)
        assert (LAUNCH[0], FAKE.fake_current_card()) == (1, 0)
        FAILING.value = b"cuCtxPushCurrent"  # which the usual launch has no need of
        run(0)
        assert (LAUNCH[0], FAKE.fake_current_card()) == (0, 0)

    driver._in_context(0, on_card_0)


def test_each_card_loads_a_kernel_once():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [0, 1] * 20))
    assert LOADS.value == 2


def test_more_than_48_kb_of_shared_memory_is_asked_for():
    run(0, LARGE)
    assert LAUNCH[7] == 64 * 1024


def test_a_kernel_can_be_loaded_during_a_capture(monkeypatch):
    monkeypatch.setattr(ctypes.c_int.in_dll(FAKE, "fake_capturing"), "value", 1)
    run(1)
    assert LOADS.value == 1


@pytest.mark.parametrize(
    "call",
    [
        "cuInit",
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "cuCtxGetCurrent",
        "cuCtxPushCurrent",
        "cuCtxPopCurrent",
        "cuThreadExchangeStreamCaptureMode",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncSetAttribute",
        "cuLaunchKernel",
    ],
)
def test_every_failure_raises_and_none_is_remembered(call):
    FAILING.value = call.encode()
    with pytest.raises(torch.OutOfMemoryError, match=rf"{call}\(.*CUDA_ERROR_OUT_OF_MEMORY"):
        run(0, LARGE)
    FAILING.value = b""
    run(0, LARGE, (7,))
    assert LAUNCH[1] == 7


def test_missing_bindings_give_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    with pytest.raises(RuntimeError, match=r"pip install 'cuda-bindings==12\.\*'"):
        driver.bindings.__wrapped__()
