"""Loading the extension and choosing its instruction set."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import fastformer as ff
from fastformer.backends import choice, cpu


def test_it_names_no_torch_library():
    binary = Path(importlib.import_module("fastformer._cpu").__file__).read_bytes()
    assert b"PyInit__cpu" in binary
    assert b"libtorch" not in binary
    assert b"libc10" not in binary


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_best_instruction_set_comes_first():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512_bf16": "avx512_bf16", "avx512": "avx512vl", "avx2": "avx2"}
    expected = [name for name, flag in needs.items() if flag in flags]
    untimed = [("amx",), ()] if "amx_bf16" in flags else [()]  # an older compiler builds none
    assert cpu.BACKEND.instruction_sets in [(*expected, "portable", *last) for last in untimed]


def test_the_environment_names_an_instruction_set(monkeypatch):
    monkeypatch.setenv("FASTFORMER_CPU_ISA", "portable")
    assert cpu.CpuBackend().instruction_set == "portable"
    monkeypatch.setenv("FASTFORMER_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*FASTFORMER_CPU_ISA.*portable"):
        cpu.CpuBackend()


def test_without_the_extension_auto_falls_back_and_cpu_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastformer._cpu", None)
    unbuilt = cpu.CpuBackend()
    monkeypatch.setattr(choice, "kernels", lambda name: unbuilt)
    x = torch.randn(1, 2, 3, 4)
    with ff.trace() as calls:
        ff.attention(x, x, x)
        ff.add_layer_norm(x, x, None, None)
    assert [call.backend for call in calls] == ["sdpa", "reference"]
    assert all("not built" in call.reason for call in calls)
    with ff.use_backend("cpu"), pytest.raises(RuntimeError, match="not built"):
        ff.attention(x, x, x)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_it_shares_torchs_openmp_runtime():
    lines = Path("/proc/self/maps").read_text().splitlines()
    assert len({line.split()[-1] for line in lines if "libgomp" in line}) == 1
