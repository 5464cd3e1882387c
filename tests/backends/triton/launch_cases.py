"""Run by test_launch.py, with recording_driver.cpp for libcuda and CPU tensors for a card's."""

import ctypes
import re
import struct
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.nvidia.driver import CudaDriver

from fastformer.backends import recording
from fastformer.backends.triton import ahead_of_time, launch

DRIVER = ctypes.CDLL("libcuda.so.1")
BF16 = torch.bfloat16
STREAMS = (0x1000, 0x2000)


@pytest.fixture
def devices(monkeypatch):
    """Every device that was made current, starting with 0."""
    history = [0]
    properties = SimpleNamespace(major=8, minor=0, multi_processor_count=108)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: history[-1])  # what Triton asks
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: history[-1], raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", history.append)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", history.append)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", STREAMS.__getitem__, raising=False)
    triton.runtime.driver.set_active(CudaDriver())
    return history


def flattened(argument):
    """The bits of each value that a kernel should receive."""
    if isinstance(argument, tuple):
        return [bits for member in argument for bits in flattened(member)]
    if isinstance(argument, float):
        return list(struct.unpack("I", struct.pack("f", argument)))
    if torch.is_tensor(argument):
        return [argument.data_ptr()]
    return [] if argument is None else [argument % 2**64]


@pytest.fixture(autouse=True)
def tensors_with_memory(monkeypatch):
    monkeypatch.setattr(
        ahead_of_time, "_empty", lambda dtype, *shape: torch.empty(shape, dtype=dtype)
    )


def launches_of(*workloads):
    recorder = ahead_of_time.Recorder(80)
    for workload in workloads:
        workload.run(recorder)
    return recorder.launches


def attention(length):
    return ahead_of_time.attention_workload(torch.bfloat16, 64, ("mask", "dropout"), length)


def launch_now(card, job):
    card.launch(job)


def record_and_replay(card, job):
    addresses = []

    def buffer(tensor):
        addresses.append(tensor.data_ptr())
        return record.allocate(tensor.shape, tensor.dtype)

    with recording.recording(torch.device("cpu")) as record:
        card.launch(job._replace(arguments=tree_map_only(torch.Tensor, buffer, job.arguments)))
    (step,) = record.steps
    assert sorted(step.uses) == list(range(len(addresses)))
    step.run(addresses)


@pytest.mark.parametrize("start", [launch_now, record_and_replay])
def test_a_kernel_gets_its_arguments_on_its_own_device_and_stream(devices, start):
    """The row kernels add empty tuples and a negative integer."""
    rows = [w for w in ahead_of_time.usual_workloads() if w.dtype == BF16 and not w.head_size]
    card, loaded = launch.Gpu(1), ctypes.c_int.in_dll(DRIVER, "modules_loaded")
    loaded.value = 0
    for job in launches_of(attention(40), attention(1), *rows):
        binary = card.binary(job)
        widths = re.findall(r"^\s*\.param \.[a-z](\d+)", binary.asm["ptx"], re.MULTILINE)
        sizes = [int(width) // 8 for width in widths]
        (ctypes.c_int * 128).in_dll(DRIVER, "parameter_sizes")[: len(sizes) + 1] = [*sizes, 0]
        start(card, job)

        received = (ctypes.c_uint64 * 128).in_dll(DRIVER, "parameters")[: len(sizes)]
        assert received == [*flattened(job.arguments), 0, 0]  # and Triton's two scratch pointers
        configuration = list((ctypes.c_uint64 * 4).in_dll(DRIVER, "configuration"))
        assert configuration == [job.programs, 32 * job.warps, binary.metadata.shared, STREAMS[1]]
        assert devices[-2:] == [1, 0]
    assert loaded.value == 3 + 16  # attention at either length, and the row kernels


def test_an_empty_grid_is_not_launched_and_a_huge_one_is_an_error(devices):
    card, job = launch.Gpu(1), launches_of(attention(8))[0]
    card.launch(job._replace(programs=0))
    with pytest.raises(RuntimeError, match="too many for one launch"):
        card.launch(job._replace(programs=2**31))
    assert devices == [0]
