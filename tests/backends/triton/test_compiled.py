"""What the compiler makes of the kernels for cards that need not be present."""

import re

import pytest
import torch

pytest.importorskip("triton")

from fastformer.backends import nvidia, reference
from fastformer.backends.triton import ahead_of_time, compile_usual_variants, launch
from fastformer.backends.triton.ahead_of_time import (
    Recorder,
    attention_workload,
    compile_workload,
    describe,
)

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("compiler")]
FP16, BF16 = torch.float16, torch.bfloat16
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448}  # NVIDIA's limits for a block


def launches_of(workload, architecture=80):
    card = Recorder(architecture)
    workload.run(card)
    return card.launches


def forward_kernel(workload, architecture=80):
    return Recorder(architecture).binary(launches_of(workload, architecture)[0])


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_size", "features"),
    [
        (80, BF16, 64, "mask dropout"),
        (80, FP16, 128, "packed dropout"),
        (86, BF16, 128, "mask causal"),
        (89, FP16, 64, "packed grouped window alibi softcap"),
        (90, FP16, 64, "full_mask bias dropout"),
        (90, BF16, 128, "packed dropout"),
        (80, BF16, 64, "packed relative dropout"),
        (90, BF16, 64, "packed dropout short"),
        (80, BF16, 128, "full_mask bias dropout softcap window alibi grouped"),
    ],
    ids=str,
)
def test_attention_fits_the_card_and_uses_its_tensor_cores(
    architecture, dtype, head_size, features
):
    workload = attention_workload(dtype, head_size, tuple(features.split()))
    binaries = compile_workload(workload, architecture)
    assert len(binaries) >= 3
    for binary in binaries:
        row, ptx = describe(workload, binary), binary.asm["ptx"]
        assert row["spill_bytes"] == 0, row
        assert row["shared_bytes"] <= SHARED_BYTES[architecture], row
        assert not re.search(r"\b(atom|red)\.", ptx), "results would not repeat"
        if binary.name not in ("attention_list_tiles", "attention_add_records"):
            has_warp_groups = architecture == 90 and "short" not in features
            assert ("wgmma.mma_async" if has_warp_groups else "mma.sync") in ptx
            # The last fallback against spills gives up the pipeline, but not the vectors.
            pipelined = binary.metadata.num_stages > 1
            assert re.search(r"cp\.async\.cg.*0x10" if pipelined else r"ld\.global\.v4", ptx)
            assert pipelined or len(workload.features) > 2


def test_no_random_bit_is_wasted_and_scores_stay_in_registers():
    binary = forward_kernel(attention_workload(BF16, 64, ("mask", "dropout")))
    scores_in_a_thread, loops, rounds = 128 * 32 // 128, 2, 7
    products = len(
        re.findall(r"mul\.\w+\.[su](32|64)\s.*(3528905107|-766062189)", binary.asm["ptx"])
    )
    assert 0 < products <= loops * rounds * scores_in_a_thread // 4
    assert "kWidth = 4" not in binary.asm["ttgir"]
    assert not re.search(r"convert_layout.*tensor<\d+x\d+(x2)*xi(1|32)\b", binary.asm["ttgir"])


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_fp32_uses_tf32_only_when_torch_allows_it(set_precision, precision):
    set_precision(precision)
    ptx = forward_kernel(attention_workload(torch.float32, 16, ())).asm["ptx"]
    assert bool(re.search(r"mma\.sync.*tf32", ptx)) == (precision == "tf32")


@pytest.mark.parametrize(
    "features", ["mask dropout", "packed causal relative", "full_mask bias window"]
)
def test_all_lengths_share_two_sets_of_kernels(features):
    def identities(length):
        workload = attention_workload(BF16, 64, tuple(features.split()), length)
        return [job.identity() for job in launches_of(workload)]

    assert identities(2) == identities(17) == identities(64) != identities(512)
    assert identities(65) == identities(77) == identities(4099) == identities(512)


def test_another_dtype_is_another_kernel():
    first, second = (launches_of(attention_workload(dtype, 64, ()))[0] for dtype in (FP16, BF16))
    assert first.identity() != second.identity()


def test_a_spill_is_seen_and_leads_to_leaner_tiles():
    job = launches_of(attention_workload(FP16, 64, ()))[0]
    cramped = job._replace(warps=2, fallbacks=())
    spills = launch.registers_and_spills(Recorder(80).binary(cramped))[1]
    halved = job.fallbacks[0][0], cramped.warps, job.stages
    lean = Recorder(80).binary(cramped._replace(fallbacks=(halved,)))
    assert launch.registers_and_spills(lean)[1] < spills


def test_too_little_shared_memory_is_an_error(monkeypatch):
    monkeypatch.setitem(nvidia.LIMITS, 80, nvidia.LIMITS[80]._replace(shared_per_block=1024))
    job = launches_of(attention_workload(BF16, 64, ("mask", "dropout")))[0]
    with pytest.raises(RuntimeError, match=r"attention_forward needs \d+ bytes of shared memory"):
        Recorder(80).binary(job._replace(fallbacks=()))


def test_the_usual_variants_cover_every_op_dtype_and_head_size():
    found = {(w.op, w.dtype, w.head_size) for w in ahead_of_time.usual_workloads()}
    ops = [("attention", 64), ("attention", 128)]
    ops += [(op, None) for op in reference.ops() if op != "attention"]
    assert found == {(op, dtype, size) for op, size in ops for dtype in (FP16, BF16)}


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_listing_of_the_row_kernels(monkeypatch, architecture):
    rowwise = [w for w in ahead_of_time.usual_workloads() if w.dtype == BF16 and not w.head_size]
    monkeypatch.setattr(ahead_of_time, "usual_workloads", lambda: rowwise)
    rows = compile_usual_variants(architecture)
    assert len({(row["kernel"], row["op"]) for row in rows}) == len(rows) == 16
    for row in rows:
        assert 16 <= row.pop("registers") <= 255
        assert row.pop("shared_bytes") <= 4096
        assert row.pop("kernel").startswith("triton_")
        assert row == {"op": row["op"], "dtype": "bfloat16", "head_size": None, "spill_bytes": 0}


def test_the_row_kernels_move_whole_vectors():
    for workload in ahead_of_time.usual_workloads():
        if workload.dtype == BF16 and not workload.head_size:
            for binary in compile_workload(workload, 80):
                if binary.name != "adam_judge":  # one program, which reads a sum for each chunk
                    assert "ld.global.v4" in binary.asm["ptx"], binary.name
