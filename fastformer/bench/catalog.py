"""Which workloads there are, and which of them a run takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product

import torch

from fastformer.bench import families, half2, host, layers, machine, whole_step
from fastformer.bench.attention import Attention
from fastformer.bench.bert import BertFineTuning, BertPreTraining, BertShape, BertStep
from fastformer.bench.lengths import Pair, fitted_pair_lengths, fitted_sentence_lengths
from fastformer.bench.translation import BeamSearch, TransformerStep
from fastformer.bench.workload import Workload

# (batch, heads, length, head size)
_CPU_SHAPES = ((64, 8, 32, 64), (16, 12, 128, 64), (4, 12, 512, 64), (1, 8, 2048, 64))
_GPU_SHAPES = tuple((16384 // length, 12, length, 64) for length in (128, 512, 1024, 2048, 4096))
_QUICK_CPU_SHAPES = ((8, 12, 128, 64), (2, 8, 512, 64))
# What a CPU's default run times in bf16 as well as in fp32.
_CPU_BF16_CASES = (
    "unmasked",
    "padding+dropout",
    "sentences",
    "full",
    "random",
    "forward",
    "whisper-tiny",
)
_TOLERABLE_EMULATED_FLOPS = 1e9


def usual_dtypes(device: torch.device) -> list[torch.dtype]:
    old_gpu = device.type == "cuda" and not machine.has_bf16(device)
    return [torch.float32, torch.float16 if old_gpu else torch.bfloat16]


def benchmarks(
    device: torch.device,
    dtypes: Sequence[torch.dtype] = (),
    quick: bool = False,
    sentences: tuple[int, ...] = (),
    pairs: tuple[Pair, ...] = (),
) -> dict[Workload, str | None]:
    """Each workload, with any reason to leave it out. Naming `dtypes` gives all their rows."""
    on_gpu = device.type == "cuda"
    if not quick:
        sentences, pairs = sentences or fitted_sentence_lengths(), pairs or fitted_pair_lengths()
    plan = {}
    for dtype in dict.fromkeys(dtypes or usual_dtypes(device)):
        unasked_bf16 = not (dtypes or on_gpu) and dtype == torch.bfloat16
        emulated = unasked_bf16 and not machine.has_bf16(device)
        full = chain(_ops(dtype, on_gpu), _small(dtype), _models(dtype, on_gpu, sentences, pairs))
        for workload in _quick(dtype, on_gpu) if quick else full:
            has_target = isinstance(workload, layers.RowWise) and workload.has_target
            if unasked_bf16 and not (has_target or workload.case in _CPU_BF16_CASES):
                continue
            reason = workload.obstacle()
            is_large = workload.flops > (0 if quick else _TOLERABLE_EMULATED_FLOPS)
            if emulated and (is_large or isinstance(workload, families.FamilyStep)):
                reason = (
                    "this CPU has no BF16 instructions, so stock products can take minutes; "
                    "--dtype bf16 runs them all the same"
                )
            plan[workload] = reason
        plan |= {row: row.obstacle() for row in half2.workloads(device, dtype, quick)}
    if not quick:
        plan |= {workload: workload.obstacle() for workload in _host(device, dtypes)}
    return plan


def _main_attention(
    dtype: torch.dtype, shapes: Sequence[tuple[int, int, int, int]]
) -> Iterator[Workload]:
    for case, padded, p in (
        ("unmasked", False, 0),
        ("dropout", False, 0.1),
        ("padding+dropout", True, 0.1),
    ):
        yield from (Attention(case, dtype, *s, padded=padded, dropout_p=p) for s in shapes)


def _ops(dtype: torch.dtype, on_gpu: bool) -> Iterator[Workload]:
    shapes = _GPU_SHAPES if on_gpu else _CPU_SHAPES
    yield from _main_attention(dtype, shapes)
    unmasked = [Attention("unmasked", dtype, *shape) for shape in shapes]
    yield from (replace(w, case="forward", trains=False) for w in unmasked)
    # Odd lengths, which fill no tile or vector.
    yield from (replace(w, case="ragged", length=w.length * 9 // 10 | 1) for w in unmasked)
    for size in (32, 128):
        yield from (replace(w, case=f"d{size}", head_size=size) for w in unmasked)
    yield from (replace(w, case="causal", causal=True) for w in unmasked)
    yield from (replace(w, case="learned-bias", learned_bias=True) for w in unmasked)
    yield from (replace(w, case="relative-bias", radius=128) for w in unmasked)
    for shape in ((1, 12, 128, 64), (1, 12, 1024, 64), (8, 16, 2048, 128)):
        yield Attention("decoding", dtype, *shape, query_length=1, trains=False)
    yield Attention("long+dropout", dtype, 1, 2, 16384, 64, dropout_p=0.1)
    yield from layers.workloads("full", dtype, on_gpu)


def _models(
    dtype: torch.dtype, on_gpu: bool, sentences: tuple[int, ...], pairs: tuple[Pair, ...]
) -> Iterator[Workload]:
    yield BertStep("sentences", dtype, 32, sentences=sentences)
    yield BertStep("full", dtype, 16 if on_gpu else 4, 512)
    if on_gpu:
        yield BertStep("padding", dtype, 64, 512, padded=True)
    yield BertFineTuning("sentences", dtype, 32, sentences=sentences)
    yield whole_step.WholeStep("accelerate", dtype, 32, sentences=sentences)
    yield whole_step.OwnWholeStep("models", dtype, 32, sentences=sentences)
    if dtype == torch.float32:
        yield whole_step.OptimizerStep("clipping", dtype)
    yield BertPreTraining("full", dtype, 16, 128)
    yield from (families.FamilyStep.of(case, dtype, sentences) for case in families.CASES)
    yield from families.FullStep.each(dtype)

    yield TransformerStep("random", dtype, 128, pairs=pairs)
    yield TransformerStep("sorted", dtype, 128, pairs=pairs, by_length=True)
    yield TransformerStep.of_the_paper(dtype)
    yield BeamSearch("sorted", dtype, 32, pairs=pairs, by_length=True)


def _host(device: torch.device, dtypes: Sequence[torch.dtype]) -> Iterator[Workload]:
    """Without a card, the GPU launch paths run too, in the dtypes of the older cards."""
    on_gpu = device.type == "cuda"
    usual = usual_dtypes(device) if on_gpu else [torch.float32, torch.float16]
    for path, dtype, model in product(
        ("card",) if on_gpu else ("cuda", "triton", "cpu"), dtypes or usual, host.MODELS
    ):
        yield host.HostStep(f"{model}+{path}", dtype)
        if model in host.BERTS and path != "cpu":
            yield host.HostWholeStep(f"{model}+{path}", dtype)
    for dtype, model in product(dtypes or usual[: 1 + on_gpu], host.BERTS):
        yield host.Sentence(f"{model}+sentence", dtype)


def _small(dtype: torch.dtype) -> Iterator[Workload]:
    """Where the fixed cost of a call matters most."""
    yield Attention("small", dtype, 1, 4, 16, 32)
    yield Attention("small+causal", dtype, 4, 4, 32, 32, causal=True)
    yield Attention("small+padding+dropout", dtype, 8, 4, 24, 32, padded=True, dropout_p=0.1)
    yield from layers.workloads("small", dtype)


def _quick(dtype: torch.dtype, on_gpu: bool) -> Iterator[Workload]:
    yield from _main_attention(dtype, _GPU_SHAPES[:2] if on_gpu else _QUICK_CPU_SHAPES)
    yield from layers.workloads("quick", dtype, on_gpu)
    if dtype == torch.float32:
        yield whole_step.OptimizerStep("clipping", dtype, BertShape(2, 256, 4, 8000))


def checks(dtype: torch.dtype) -> Iterator[Workload]:
    """Every op and option, at sizes that span several tiles and end inside one."""
    base = Attention("unmasked", dtype, 2, 2, 141, 64)
    yield base
    yield replace(base, case="padding+dropout", padded=True, dropout_p=0.1)
    yield replace(base, case="packed+dropout", padded=True, packed=True, dropout_p=0.1)
    yield replace(base, case="causal+grouped", causal=True, key_heads=1, head_size=128)
    yield replace(base, case="cross+learned-bias", query_length=45, learned_bias=True, head_size=32)
    yield replace(base, case="window+alibi+softcap", window=(40, 9), alibi=True, softcap=2.0)
    yield replace(base, case="packed+relative-bias", padded=True, packed=True, radius=20)
    yield replace(base, case="d256", batch=1, length=75, head_size=256)
    yield replace(base, case="decoding", query_length=1, trains=False)
    yield from layers.workloads("check", dtype)
