"""The interpreter catches planted faults, and lets their mended twins pass."""

import pytest
import torch

import fastformer as ff
from fastformer.backends import plans
from tests.backends.cuda.conftest import pascal_compiler
from tests.ops import calls
from tests.ptx import cards, interpreter
from tests.ptx.interpreter import Fault
from tests.ptx.snippets import run
from tests.targets import Target

__all__ = ["pascal_compiler"]

# Of a block of two warps: the word of the same lane in the other warp, and who is in a first half.
OTHERS = "xor.b32 %r0, own, 128; setp.lt.u32 %p0, thread, 16; setp.lt.u32 %p1, thread, 32;"
SHUFFLE = "shfl.sync.bfly.b32 %r1, thread"
COPY = "cp.async.ca.shared.global [own], [at0], 4; cp.async.commit_group;"

# The code, what mends it, what breaks it, and the report.
FAULTS = {
    "past a tensor": ("ld.global.u32 %r1, [at0+{}];", 0, 4, "4 bytes .* lie in no tensor"),
    "before a tensor": ("st.u32 [at0+{}], 1;", 0, -4, "lie in no tensor"),
    "past shared": ("st.shared.u8 [{}], 1;", 511, 512, "at 512, of 512 in shared"),
    "before shared": ("ld.shared.u32 %r1, [own+{}];", 0, -4, "at -4, of 512 in shared"),
    "past shared, generically": (
        "cvta.shared.u64 %d0, shared; ld.u32 %r1, [%d0+{}];",
        *(508, 512, "of 512 in shared"),
    ),
    "past local": ("st.local.u32 [local+{}], 1;", 4, 16, "in local memory"),
    "past the parameters": ("ld.param.u32 %r1, [tensor0+{}];", 4, 8, "in parameter memory"),
    "misaligned vector": ("ld.global.{} [at0];", "u32 %r1,", "v2.u32 {%r1, %r2},", "misaligned: 8"),
    "misaligned matrix": (
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r1}}, [{}];",
        *(16, 8, "misaligned: 16"),
    ),
    "misaligned copy": (
        "shl.b32 %r1, own, 1; cp.async.ca.shared.global [%r1], [at0], {}, 4;",
        *(4, 8, "misaligned: 8"),
    ),
    "read after write": (
        "@%p1 st.shared.u32 [own], 1; {} ld.shared.u32 %r1, [%r0];",
        *("bar.sync 0;", "", "race: it reads what another warp wrote"),
    ),
    "write after read": (
        "@%p1 ld.shared.u32 %r1, [%r0]; {} st.shared.u32 [own], 1;",
        *("bar.sync 0;", "", "race: it overwrites what another warp read"),
    ),
    "two values in one place": (
        "shr.u32 %r1, thread, 5; st.shared.u32 [0], {};",
        *(7, "%r1", "another warp wrote"),
    ),
    "one byte in common": (
        "@%p1 st.shared.u16 [0], 1; @!%p1 st.shared.u8 [{}], 2;",
        *(2, 1, "another warp wrote"),
    ),
    "lanes, after a write": (
        "xor.b32 %r2, own, 4; st.shared.u32 [own], 1; {} ld.shared.u32 %r1, [%r2];",
        *("bar.warp.sync -1;", "", "race: lane 0 reads what another lane wrote"),
    ),
    "lanes, after a read": (
        "xor.b32 %r2, own, {}; ld.shared.u32 %r1, [%r2]; st.shared.u32 [own], 1;",
        *(0, 64, "race: lane 0 overwrites what another lane read"),
    ),
    "read after atomics": (
        "red.shared.add.u32 [0], 1; {} ld.shared.u32 %r1, [0];",
        *("bar.sync 0;", "", "race: it updates what another warp read"),
    ),
    "a barrier before the wait": (
        COPY + "{} ld.shared.u32 %r1, [%r0];",
        *("cp.async.wait_group 0; bar.sync 0;", "bar.sync 0; cp.async.wait_group 0;", "race"),
    ),
    "warps in global memory": (
        "ld.param.u64 %d0, [tensor0]; setp.eq.u32 %p2, block, 0; @!%p2 ret;"
        "ld.global.u32 %r1, [%d0]; {} @%p0 st.global.u32 [%d0], 5;",
        *("bar.sync 0;", "", "race: it reads what another warp wrote"),
    ),
    "blocks in global memory": (
        "bar.sync 0; {}.u32 [at0], block; bar.sync 0;",
        *("red.global.add", "st.global", "race: it overwrites what another block wrote"),
    ),
    "a barrier in half a warp": ("{} bar.sync 0;", "", "@%p0", "lanes 0xffff0000 take no part"),
    "a barrier in one warp": ("{} bar.sync 0;", "", "@%p1", "warp 0 has stopped in line"),
    "a barrier after some have left": ("{} bar.sync 0;", "", "@%p0 ret;", "0xffff take no part"),
    "a barrier on each side": (
        "@%p0 bra low; {0} bra end; low: {0} end: bar.sync 0;",
        *("", "bar.sync 0;", "wait here, and others elsewhere"),
    ),
    "a shuffle that names absent lanes": (
        f"@!%p0 bra end; {SHUFFLE}, 1, 31, {{}}; end: bar.sync 0;",
        *("0xffff", -1, "wait here, and others elsewhere"),
    ),
    "a shuffle from an absent lane": (
        f"@%p0 {SHUFFLE}, {{}}, 31, 0xffff;",
        *(8, 16, "lane 0 reads lane 16"),
    ),
    "a lane outside its mask": ("bar.warp.sync {};", -1, 1, "not in its own mask"),
    "a product in half a warp": (
        "{} mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {{%r1, %r2, %r3, %r4}}, {{%r5, %r6}}, {{%r7}}, {{%r1, %r2, %r3, %r4}};",
        *("", "@%p0", "take no part"),
    ),
    "an unknown instruction": ("{}.b32 %r1, %r0;", "not", "cnot", "unknown instructions: cnot.b32"),
    "an unknown modifier": ("add{}.s32 %r1, %r0, 1;", "", ".sat", "unknown instructions: add.sat"),
}


@pytest.mark.parametrize(("code", "mended", "broken", "report"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_reported(code, mended, broken, report):
    run(OTHERS + code.format(mended), torch.zeros(64), threads=64, blocks=2)
    with pytest.raises(Fault, match=report):
        run(OTHERS + code.format(broken), torch.zeros(64), threads=64, blocks=2)


def test_a_report_says_where():
    code = "setp.eq.u32 %p0, thread, 40;\n@%p0 st.shared.u32 [2], 1;"
    with pytest.raises(
        Fault, match=r"(?s)snippet: .*warp 1 of block \(0, 0, 0\), line \d+: @%p0 st"
    ):
        run(code, threads=64)


@pytest.mark.parametrize(
    ("code", "arrives"),
    [
        ("", False),
        ("ld.shared.f32 %r1, [own];", False),
        ("ld.local.f32 %r1, [local];", False),
        (f"{COPY} cp.async.wait_group 1; ld.shared.f32 %r1, [own];", False),
        (f"{COPY} cp.async.wait_group 0; ld.shared.f32 %r1, [own];", True),
    ],
)
def test_what_is_unwritten_or_still_under_way_reads_as_nan(code, arrives):
    values = torch.ones(32)
    run(f"{code} st.global.f32 [at0], %r1;", values)
    assert (values == 1).all() if arrives else values.isnan().all()


def test_blocks_may_hand_on_data_through_fences():
    total = torch.zeros(32, dtype=torch.int32)
    code = "ld.global.u32 %r0, [at0]; add.u32 %r0, %r0, 1; st.global.u32 [at0], %r0; membar.gl;"
    run(code, total, blocks=3)
    assert (total == 3).all()


@pytest.mark.usefixtures("pascal_compiler")
@pytest.mark.parametrize(
    ("old", "new", "report"),
    [("bar.sync", "// ", "race"), ("ld.global.v4.u32", "ld.global.v4.u64", "misaligned|bounds")],
)
def test_a_fault_in_a_compiled_kernel(monkeypatch, old, new, report):
    cards.install(monkeypatch, "cuda", 60)
    inputs = calls.layer_norm_inputs(Target("cuda"), 3, 768, grad=False)
    with ff.use_backend("cuda"):
        calls.check_layer_norm(*inputs)
        monkeypatch.setattr(
            cards, "load", lambda name, ptx: interpreter.Kernel(name, ptx.replace(old, new))
        )
        plans.forget()
        with pytest.raises(Fault, match=f"layer_norm.*({report})"):
            calls.check_layer_norm(*inputs)
