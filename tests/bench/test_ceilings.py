"""Which peak a CPU's rows are held to. Every rate here is made up."""

from types import SimpleNamespace

import pytest
import torch

from fastformer.bench import ceilings, machine
from fastformer.bench.attention import Attention


def spin(dtype, rounds):
    return 1e15


def refuse(dtype, rounds):
    raise RuntimeError("Linux refused this process AMX's tiles")


@pytest.mark.parametrize(
    ("dtype", "has_amx", "loop", "expected"),
    [
        (torch.bfloat16, True, spin, "measured AMX peak"),
        (torch.float32, True, spin, "measured FMA peak"),
        (torch.float16, True, spin, "large matrix product"),
        (torch.bfloat16, True, None, "large matrix product"),
        (torch.bfloat16, True, refuse, "large matrix product"),
        (torch.bfloat16, False, None, "measured FMA peak"),
    ],
)
def test_tiles_raise_the_ceiling_under_any_instruction_set(
    monkeypatch, dtype, has_amx, loop, expected
):
    builds = {"amx": SimpleNamespace(spin_multiply_adds=loop)} if loop else {}
    kernels = SimpleNamespace(
        instruction_sets=("avx512",),
        fma_peak=lambda dtype: 1e11,
        extension=SimpleNamespace(runnable_kernels=lambda: builds),
    )
    monkeypatch.setattr(machine, "cpu_kernels", lambda: kernels)
    monkeypatch.setattr(machine, "has_amx", lambda: has_amx)
    torchs = ceilings.Ceiling("large matrix product", 8e11, "FLOP/s")
    monkeypatch.setattr(ceilings, "_arithmetic_peak", lambda *_: torchs)
    workload = Attention("unmasked", dtype, 1, 1, 8, 8)
    assert ceilings.ceiling(workload, torch.device("cpu")).name == expected
