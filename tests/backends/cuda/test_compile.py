"""NVRTC and `fastformer compile`, with no card."""

import dataclasses
import json
import sys
import types

import pytest
import torch

from fastformer.backends import nvidia, reference, triton
from fastformer.backends.cuda import (
    cross_entropy,
    feed_forward,
    gated_feed_forward,
    layer_norm,
    nvrtc,
    rotary,
)
from fastformer.cli import compile, main
from tests.backends.cuda.probes import probe

pytestmark = pytest.mark.usefixtures("pascal_compiler")
KEYS = ["kernel", "op", "dtype", "head_size", "registers", "spill_bytes", "shared_bytes"]


@pytest.fixture
def few_variants(monkeypatch):
    monkeypatch.setattr(compile, "usual_variants", lambda _: [probe("shift<true>")])


@pytest.mark.parametrize("architecture", [60, 75])
@pytest.mark.thorough
@pytest.mark.exhaustive
def test_the_usual_variants_fit_the_card_without_spills(capsys, architecture):
    assert main(["compile", "--arch", f"sm_{architecture}", "--json"]) == 0
    kernels = json.loads(capsys.readouterr().out)
    assert len({kernel["kernel"] for kernel in kernels}) == len(kernels)
    for kernel in kernels:
        assert list(kernel) == KEYS
        assert 0 < kernel["registers"] <= 255
        assert kernel["spill_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= nvidia.card(architecture).shared_per_block
    covered = {(kernel["op"], kernel["dtype"], kernel["head_size"]) for kernel in kernels}
    for dtype in ("float32", "float16"):
        assert {("attention", dtype, size) for size in (32, 64, 128)} <= covered
        assert {(op, dtype, None) for op in reference.ops() if op != "attention"} <= covered


@pytest.mark.thorough
def test_the_unusual_row_kernels_do_not_spill_either():
    dtype = torch.bfloat16
    variants = [feed_forward.variant_of(dtype, "gelu", 1, True), cross_entropy._variant(dtype, 512)]
    for run, spans in ((1, 1), (1, 12), (1, 16), (1, 17), (8, 12), (8, 17)):
        variants.append(layer_norm._variant(False, (dtype,) * 7, True, run, spans))
        variants.append(layer_norm._variant(True, (dtype,) * 7, True, run, spans))
    assert [v.name for v in variants if nvrtc.build(v, 60).stack_bytes] == []


@pytest.mark.parametrize("architecture", [60, 75])
@pytest.mark.thorough
def test_nor_do_those_of_llamas_layer(architecture):
    half, full = torch.float16, torch.float32
    variants = [gated_feed_forward._variant(full, "gelu", run, True) for run in (1, 4)]
    variants += [rotary._variant(half, full, full, run, True) for run in (1, 8)]
    for backward, run, spans in ((False, 4, 3), (True, 1, 12), (True, 4, 17)):
        variants.append(
            layer_norm._variant(backward, (full,) * 7, True, run, spans, "add_rms_norm")
        )
    assert [v.name for v in variants if nvrtc.build(v, architecture).stack_bytes] == []


def test_spills_are_reported():
    roomy = layer_norm._variant(True, (torch.float32,) * 7, False, 4, 4)
    cramped = nvrtc.build(dataclasses.replace(roomy, min_blocks=16), 60)
    assert cramped.registers == 32
    assert cramped.spill_bytes > 0
    assert cramped.stack_bytes > 0


def test_a_compile_error_names_its_line():
    variant = dataclasses.replace(probe("write_shared"), definitions="int x = undeclared;")
    with pytest.raises(RuntimeError, match=r'entry\(\d+\): error: identifier "undeclared"'):
        nvrtc.build(variant, 60)


def test_too_much_shared_memory_is_refused():
    with pytest.raises(RuntimeError, match="cannot run on sm_60"):
        nvrtc.build(probe("write_shared", shared_bytes=49 * 1024), 60)


@pytest.mark.parametrize(
    "kernel", ["matrix_product", "matrix_load<1, true>", "matrix_load<2, false>"]
)
def test_the_tensor_core_instructions_assemble(kernel):
    assert nvrtc.build(probe(kernel), 75).registers > 0


@pytest.mark.usefixtures("few_variants")
def test_the_table(capsys):
    assert main(["compile", "--arch", "sm_61"]) == 0
    header, row, _, summary = capsys.readouterr().out.splitlines()
    assert header.split() == KEYS
    assert row.split()[:4] == ["probe_shift_true_", "probe", "float32", "-"]
    assert "sm_61" in summary


@pytest.mark.usefixtures("few_variants")
@pytest.mark.parametrize(
    ("architecture", "version", "expected"),
    [("sm_75", "3.6.0", []), ("sm_80", "3.6.0", [{"kernel": 80}]), ("sm_80", "3.4.0", [])],
)
def test_triton_kernels_are_listed_where_they_would_run(
    monkeypatch, capsys, architecture, version, expected
):
    """Torch 2.8 brings Triton 3.4."""
    compiler = types.SimpleNamespace(compile_usual_variants=lambda number: [{"kernel": number}])
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__=version))
    monkeypatch.setattr(triton, "_triton_refusal", triton._triton_refusal.__wrapped__)
    monkeypatch.setattr(triton, "_module", lambda name: compiler)
    assert main(["compile", "--arch", architecture, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1:] == expected


@pytest.mark.parametrize("name", ["sm_35", "sm_65", "p100", ""])
def test_an_unsupported_architecture_is_a_usage_error(capsys, name):
    with pytest.raises(SystemExit, match="2"):
        main(["compile", "--arch", name])
    assert "not a supported architecture: sm_60" in capsys.readouterr().err


def test_without_a_card_the_architecture_must_be_named(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(["compile"])
    assert "--arch sm_60" in capsys.readouterr().err


def test_an_architecture_that_no_nvrtc_knows(capsys):
    assert main(["compile", "--arch", "sm_990"]) == 1
    assert "no NVRTC compiles for sm_990 (NVRTC 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("torch_cuda", "architecture", "major"),
    [("12.6", 75, "12"), ("13.0", 75, "13"), ("13.0", 60, "12"), (None, 60, "12")],
)
def test_torchs_own_major_is_taken_if_it_knows_the_card(
    monkeypatch, torch_cuda, architecture, major
):
    def load(path):
        version = "13" if "13" in path.rpartition("nvrtc")[2] else "12"
        return types.SimpleNamespace(version=version, architectures=(75, 60)[: 14 - int(version)])

    monkeypatch.delenv(nvrtc.LIBRARY, raising=False)
    monkeypatch.setattr(nvrtc, "Compiler", load)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    assert nvrtc.compiler.__wrapped__(architecture).version == major


def test_a_missing_library_gives_the_install_line(monkeypatch, tmp_path):
    monkeypatch.setenv(nvrtc.LIBRARY, str(tmp_path / "absent.so"))
    with pytest.raises(RuntimeError, match=r"absent\.so.*pip install nvidia-cuda-nvrtc-cu12"):
        nvrtc.compiler.__wrapped__(60)
