"""What the documented figures of the `half2` product rest on: its model, and its disassembly."""

import importlib
from pathlib import Path

import pytest
import torch

from fastformer.backends.cuda import matmul, nvrtc
from tests.targets import Target


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module


@pytest.mark.usefixtures("emulate")
@pytest.mark.parametrize("depth", [77, 205, 568, 2101])
def test_the_fast_model_rounds_as_the_kernel_does(script, depth):
    model, target = script("half2_rounding"), Target("cuda")
    a, b, bias = (
        target.randn(*shape, dtype=torch.float16, grad=False)
        for shape in ((130, depth), (depth, 131), (131,))
    )
    a[128:], b[:, 128:] = a[128:].abs(), b[:, 128:].abs()  # a tile of one sign
    a[0, 9], b[9, 129] = 300, 300  # and one that overflows
    a, b = matmul.laid_out("nt", a, b)
    model.terms.clear()
    for dtype, addend in ((torch.float32, None), (torch.float16, bias)):
        ours, theirs = torch.ones(2, 130, 131, dtype=dtype)
        matmul.multiply(a, b, ours, addend, addend is None)
        model.multiply(a, b, theirs, addend, addend is None)
        assert torch.equal(ours, theirs)
    assert ("redone" in model.terms) == (depth >= 128)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_the_main_loop_is_nearly_all_hfma2(script, pascal_compiler, layout):
    counting = script("count_instructions")
    if pascal_compiler.version != "12.6" or not counting.find_nvdisasm():
        pytest.skip("the figures are those of NVRTC 12.6, and need nvdisasm")
    variant = matmul.variant(layout)
    binary, loops = nvrtc.build(variant, 60), script("half2_product").main_loops(variant)
    assert (binary.spill_bytes, binary.stack_bytes) == (0, 0)
    assert counting.resident_warps(variant, 60) == 16
    assert loops[64]["HFMA2"] == 2048 >= 0.85 * loops[64].total()
    assert not {"LD", "ST"} & set(loops[64]), "an access of unknown address space"
