"""Decides what runs a checked attention call: our kernels, torch's, or the plain formula."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice, lengths, rivals, sdpa, torch_cuda, torch_packed, verdicts
from fastformer.backends.choice import Choice
from fastformer.backends.cpu import rules
from fastformer.backends.interface import Case, Job, Kind
from fastformer.backends.reference.attention import (
    Inputs,
    Options,
    Request,
    formula,
    formula_with_weights,
    packed_formula_for_export,
)
from fastformer.backends.tuples import replaced
from fastformer.ops.attention_operator import (
    NO_SLOPE_GRADIENT,
    Attend,
    check_all_offsets,
    needs_grad,
    on_kernels,
)
from fastformer.ops.checking import watcher
from fastformer.ops.exporting import is_exporting
from fastformer.ops.subclasses import why_no_kernel

# Up to here the formula serves what no kernel covers, since it has every derivative.
_MOST_FORMULA_SCORES = 2**16


class Rival(NamedTuple):
    """How torch would run a call that our kernels cover, in memory that is linear in length."""

    backend: str
    attend: Attend
    packed_route: torch_packed.Route | None = None


def route(
    eager: bool,
    caller: str,
    dtype: torch.dtype,
    example: Inputs,
    options: Options,
    return_weights: bool,
    shares_offsets: bool,
) -> Attend:
    """What runs every call whose inputs are like the example's, once they are cast to `dtype`."""
    request = replaced(Request.of(example, options, needs_grad(example.bias)), dtype=dtype)
    uncovered = subclass = why_no_kernel(*example)
    if return_weights:
        uncovered = "no kernel builds the matrix for return_weights"
    elif needs_grad(example.alibi_slopes):
        uncovered = NO_SLOPE_GRADIENT
    exporting = is_exporting()  # a graph meets other lengths, and ONNX's tracer refuses groups
    is_square = not exporting and example.query.shape[2] == example.key.shape[2]
    torch_can_run = sdpa.can_express(request, is_square, example.bias)
    torch_can_run = torch_can_run and not (exporting and request.heads != request.key_heads)

    kind, on_cpu = request.kind(), request.device.type == "cpu"
    trains = eager and rivals.trains(*example[:3], example.bias, example.relative_bias)
    if eager:
        kind = kind._replace(case=case_of(example, trains))
    # Where a rule gives a plain call to a card's tensor cores, ours need not even be compiled.
    defers = not eager or (not on_cpu and torch_cuda.is_plain(kind))
    defers = defers and not (on_cpu and request.key_size != request.value_size)
    chosen = choice.select(kind, uncovered, torch_can_run, defers)

    if not chosen.is_kernel():
        chosen, plain = _fallback(request, chosen, example, subclass, torch_can_run, return_weights)

        def fall_back(*fields: Any) -> Any:
            inputs = Inputs(*fields)
            choice.trace_fallback(caller, chosen)
            if exporting and inputs.cu_seqlens_q is not None:
                return packed_formula_for_export(inputs, options)
            check_all_offsets(inputs)
            return plain(inputs, options)

        return fall_back

    ours = on_kernels(eager, caller, chosen.backend, request, example)
    if not eager:
        return ours
    # A checkpoint's first pass has no gradient, and has to draw the mask of its second.
    trains = trains or options.dropout_p > 0
    winner, rival = contest(request, chosen, example, trains, shares_offsets)
    return rivals.traced(caller, winner, ours if rival is None else rival.attend)


def case_of(inputs: Inputs, trains: bool) -> Case:
    terms = ("mask", inputs.mask), ("bias", inputs.bias)
    by_pair = [name for name, t in terms if t is not None and t.shape[2] > 1 and t.stride(2)]
    return Case(lengths.are_short(inputs), trains, tuple(by_pair))


def contest(
    request: Request,
    chosen: Choice,
    example: Inputs,
    trains: bool,
    shares_offsets: bool,
    least_saving: Callable[[Rival], float] | None = None,
) -> tuple[Choice, Rival | None]:
    """The winner, and the rival if that has won. Only a block gives a `least_saving`.

    Of the example's query, key and value, only the layout is read.
    """
    offsets, is_packed = example.cu_seqlens_q, "packed" in request.given
    if not choice.hands_over() or (is_packed and not verdicts.can_time(request.device)):
        return chosen, None
    sequences = example.query.shape[0] if offsets is None else len(offsets) - 1
    sizes = sequences * request.heads, *lengths.typical_lengths(example)
    kind = request.kind()._replace(case=case_of(example, trains))
    job = Job(kind, sizes, trains, least_saving is not None)
    # torch's gradients are wrong for a row whose whole bias is finfo.min. Only tensor cores that
    # our kernels cannot use are worth that.
    if trains and "bias" in request.given and not choice.kernels(chosen.backend).deferral(kind):
        return chosen, None
    if not is_packed:
        rival = _dense_rival(request, job, example)
    elif (rival := _packed_rival(request, example, shares_offsets)) is not None:
        # Its time goes by the bound on lengths, and ours by the lengths themselves.
        longest = verdicts.size_class(max(torch_packed.bounds(example)))
        way = f"against {rival.packed_route} to {longest}"
        job = job._replace(rival=way)
    if rival is None:
        return chosen, None

    def field() -> rivals.Field:
        like = partial(torch.randn_like, dtype=request.dtype, device=request.device)
        heads = (like(tensor).requires_grad_(trains) for tensor in example[:3])
        others = (
            rivals.leaf(each, trains and each.requires_grad) if isinstance(each, Tensor) else each
            for each in example[3:]
        )
        inputs = Inputs._make((*heads, *others))
        if shares_offsets:  # which spares torch's route half of its small ops
            inputs = inputs._replace(cu_seqlens_k=inputs.cu_seqlens_q)
        return on_kernels(True, kind.op, chosen.backend, request, inputs), rival.attend, inputs

    saving = 0.0 if least_saving is None else least_saving(rival)
    winner = rivals.judge(job, chosen, rival.backend, field, saving)
    return winner, None if winner.is_kernel() else rival


def _packed_rival(request: Request, example: Inputs, shares_offsets: bool) -> Rival | None:
    name = torch_packed.route(request, example, shares_offsets)
    if name is None or torch_packed.refusal(name, request.kind()):
        return None
    options = request.options
    return Rival(
        "sdpa", lambda *fields: torch_packed.attention(Inputs(*fields), options, name), name
    )


def _dense_rival(request: Request, job: Job, example: Inputs) -> Rival | None:
    (query, key, _, mask, bias), options, kind = example[:5], request.options, job.kind
    if not sdpa.can_express(request, query.shape[2] == key.shape[2], bias):
        return None
    # For the rest, torch raises or builds every score.
    if request.key_size != request.value_size or options.dropout_p == 1 or options.scale <= 0:
        return None
    if not all(_suits_torch(term, key.shape[2]) for term in (mask, bias) if term is not None):
        return None
    if not all(t.numel() and t.stride(3) == 1 for t in example[:3]):
        return None
    is_grouped, has_flash = request.heads != request.key_heads, torch._C._get_flash_sdp_enabled()
    if verdicts.can_time(request.device):
        architecture = torch_cuda.architecture(request.device)
        has_flash = has_flash and torch_cuda.has_flash_kernel(kind, architecture)
        if not (has_flash or _has_efficient_kernel(kind, architecture)) or not all(
            step % 8 == 0 for t in example[:3] for step in (t.storage_offset(), *t.stride()[:3])
        ):
            return None
        is_grouped = is_grouped and not has_flash
    elif not has_flash:
        return None
    elif rules.prefers_formula(job):
        return Rival("reference", partial(sdpa.products_and_softmax, options.scale))

    if request.given or request.heads != request.key_heads:
        return Rival("sdpa", lambda *fields: sdpa.guarded(Inputs(*fields), options, is_grouped))
    attend: Attend = F.scaled_dot_product_attention
    rate, is_causal = options.dropout_p, options.window_right == 0
    if options.scale != 1 / math.sqrt(request.key_size):  # torch is slow to parse a keyword
        attend = partial(attend, scale=options.scale)
    return Rival("sdpa", lambda q, k, v, *_: attend(q, k, v, None, rate, is_causal))


def _suits_torch(term: Tensor, keys: int) -> bool:
    """Padded keys can be cleared for it only if they are the same in every head."""
    by_head, by_query = (term.shape[axis] > 1 and term.stride(axis) != 0 for axis in (1, 2))
    return (term.shape[3], term.stride(3)) == (keys, 1) and (by_query or not by_head)


def _has_efficient_kernel(kind: Kind, architecture: int) -> bool:
    """It gives a bias's gradient for every pair, so a learned bias has to be that large already."""
    if "bias_grad" in kind.features and not (kind.case and "bias" in kind.case.by_pair):
        return False
    is_enabled = torch._C._get_mem_efficient_sdp_enabled()
    return is_enabled and torch_cuda.fits_efficient_kernel(kind, architecture)


def _fallback(
    request: Request,
    chosen: Choice,
    example: Inputs,
    subclass: str | None,
    torch_can_run: bool,
    return_weights: bool,
) -> tuple[Choice, Callable[[Inputs, Options], Any]]:
    """For a call that no kernel is to run."""
    if return_weights:
        return chosen, formula_with_weights
    if chosen.backend == "sdpa":
        device = request.device.type
        if device not in ("cpu", "cuda") or choice.stands_aside("auto"):
            return chosen, sdpa.attention
        return chosen, partial(sdpa.guarded, repeats_heads=device == "cpu")
    if choice.named_backend() != "auto":
        return chosen, formula
    on_torch = Choice("sdpa", chosen.reason)
    if subclass:  # which may not mix with a mask that we build
        return (on_torch, sdpa.attention) if torch_can_run else (chosen, formula)
    if not (sdpa.can_express_with_mask(request) and _outgrows_formula(example)):
        return chosen, formula
    attend = sdpa.attention if torch_can_run else sdpa.attention_with_mask
    return on_torch, lambda inputs, options: attend(sdpa.without_padded_keys(inputs), options)


def _outgrows_formula(inputs: Inputs) -> bool:
    """An export would fix the sizes that we look at, and transforms need the formula."""
    if choice.stands_aside("auto") or watcher() in ("transform", "tangents"):
        return False
    batch, heads, queries, _ = inputs.query.shape
    return bool(batch * heads * queries * inputs.key.shape[2] > _MOST_FORMULA_SCORES)
