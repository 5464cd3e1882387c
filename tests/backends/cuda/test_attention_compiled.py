"""What NVRTC makes of the attention kernels. Other versions allocate registers differently."""

import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastformer.backends.cuda import attention_variants, nvrtc, tiles
from fastformer.backends.cuda.tiles import DIRECTIONS

counting = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/count_instructions.py"))
)
HEAD_SIZES = [
    pytest.param(size, marks=() if size == 64 else pytest.mark.exhaustive) for size in (32, 64, 128)
]
needs_nvdisasm = pytest.mark.skipif(
    not counting.find_nvdisasm(), reason="needs nvdisasm, on the PATH or named by $NVDISASM"
)


@pytest.fixture
def tuned_compiler(pascal_compiler):
    if pascal_compiler.version != "12.6" or nvrtc.compiler(75).version != "12.6":
        pytest.skip("the figures are those of NVRTC 12.6")


def main_loop(architecture, dtype, head_size, direction, short=False):
    variant = counting.chosen(architecture, dtype, head_size, direction, short, "plain")
    pairs_per_thread = variant.tile.queries * variant.tile.keys // variant.threads
    products = 2 if direction == "forward" else 5
    return counting.main_loop(variant, architecture), products * pairs_per_thread * head_size


@pytest.mark.thorough
@pytest.mark.usefixtures("tuned_compiler")
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize(
    ("architecture", "dtype", "shared_kb"),
    [(60, torch.float32, 48), (60, torch.float16, 48), (75, torch.float16, 64)],
    ids=str,
)
def test_no_spills_and_eight_resident_warps(architecture, dtype, shared_kb, head_size):
    """On the old cards, no usual kernel has to give way to a leaner one."""
    for variant in attention_variants.of_row(tiles.choose(architecture, dtype, head_size), dtype):
        binary = nvrtc.build(variant, architecture)
        assert (binary.spill_bytes, binary.stack_bytes) == (0, 0), variant.name
        assert binary.shared_bytes <= shared_kb * 1024, variant.name
        assert counting.resident_warps(variant, architecture) >= 8, variant.name


@pytest.mark.thorough
@pytest.mark.usefixtures("tuned_compiler")
def test_a_kernel_that_spills_gives_way_to_the_next_tile():
    choices = tiles.choose(75, torch.float16, 64).forward
    first = attention_variants.tiled("forward", torch.float16, 64, choices, "relative")
    chosen = nvrtc.without_spills(first, 75)
    assert nvrtc.build(first, 75).spill_bytes > 0
    assert chosen.tile == choices[1]
    assert nvrtc.build(chosen, 75).stack_bytes == 0
    assert counting.resident_warps(chosen, 75) >= 8


@needs_nvdisasm
@pytest.mark.thorough
@pytest.mark.usefixtures("tuned_compiler")
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_pascal_loops_are_mostly_fmas(head_size, direction):
    counts, needed = main_loop(60, torch.float32, head_size, direction)
    assert needed <= counts.interior["FFMA"] < 1.01 * needed
    assert counting.share(counts.interior, "FFMA") >= 0.7
    assert counts.interior["XOR3"] < counts.dropout["XOR3"]
    assert counts.stalled < 0.15 * needed
    assert not {"LD", "ST", "ATOM"} & set(counts.edge), "an access of unknown address space"


@needs_nvdisasm
@pytest.mark.thorough
@pytest.mark.usefixtures("tuned_compiler")
@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("head_size", HEAD_SIZES[1:])
def test_turing_does_every_product_on_tensor_cores(head_size, direction, short):
    counts, needed = main_loop(75, torch.float16, head_size, direction, short)
    assert counts.dropout["HMMA"] * (16 * 8 * 8) == needed * 32
    assert counts.dropout["LDSM"] > 0


def test_counting_weighs_products_and_follows_each_path():
    lines = ["MOV R0, RZ ;", ".L_x_0:", "{ BAR.SYNC 0x0 ;", "LDG.E.128 R4, [R2] }", ".L_x_1:"]
    lines += ["FFMA R0, R1.reuse, R5, R0 ;", "FFMA R2, R1, R9, R2 ;"] * 64
    lines += ["@P0 BRA `(.L_x_1) ;", "@!P1 BRA `(.L_x_2) ;"]
    lines += ["SEL R0, R0, R3, P2 ;"] * 8 + [".L_x_2:", "@P3 BRA `(.L_x_3) ;", "RED.E.ADD R0 ;"]
    lines += [".L_x_3:", "@P5 BRA `(.L_x_4) ;", *["LOP3.LUT R0, R1, R2, R3, 0x96 ;"] * 8]
    lines += ["BRA `(.L_x_5) ;", ".L_x_4:", "FMUL R0, R0, R1 ;", ".L_x_5:"]
    lines += ["@P4 BRA `(.L_x_0) ;", "EXIT ;"]
    text = "\n".join(line if line[0] == "." else f"  /*00f8*/  {line}" for line in lines)
    interior, dropout, edge, stalled = counting.count(counting.parse(text), 3 * 128, 8)
    assert interior == Counter(BAR=1, LDG=1, FFMA=384, BRA=7, RED=1, FMUL=1)
    assert dropout == interior + Counter(XOR3=8, BRA=1) - Counter(FMUL=1)
    assert edge == dropout + Counter(SEL=8)
    assert stalled == 3 * 64
