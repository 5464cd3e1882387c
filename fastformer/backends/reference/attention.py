"""softmax(cap(scale·Q·Kᵀ) + biases, over the allowed keys), dropout, times V.

Query i stands at position p = i if `top_left`, else i + Lk − Lq. Key j is allowed when the mask is
True, no bias is −inf, and p − window_left ≤ j ≤ p + window_right. A row with no allowed key
gives zeros, and a key that a per-key mask or bias removes has no effect even if it is NaN.
"""

import math
import operator
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import interface
from fastformer.backends.interface import Case
from fastformer.backends.reference._arithmetic import dropout, widen
from fastformer.backends.trials import Trial, exact
from fastformer.backends.tuples import replaced

OP = "attention"
UNBOUNDED = -1


class Inputs(NamedTuple):
    """Tensors have any strides, zero included, and any size may be zero."""

    query: Tensor  # [B, H, Lq, D], or packed [Tq, H, D]
    key: Tensor  # [B, Hkv, Lk, D], or packed [Tk, Hkv, D]; head h reads h // (H / Hkv)
    value: Tensor  # as key, with Dv for D
    mask: Tensor | None = None  # bool [B or 1, H or 1, Lq or 1, Lk or 1]; never when packed
    bias: Tensor | None = None  # shaped as the mask; the query's dtype or fp32
    alibi_slopes: Tensor | None = None  # fp32 [H], contiguous; adds −slope·|p − j|
    # Contiguous [B + 1], both int32 or both int64. Rows outside every sequence get zeros. Values
    # are checked only on the CPU, so a GPU kernel clamps them to its buffers.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seed: Tensor | None = None
    # Hints for choosing tiles, 0 when unknown. The result must be right when they are too small.
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    # fp32 [H, 2R + 1], contiguous; adds the element [h, R + clamp(j − p, −R, R)].
    relative_bias: Tensor | None = None


class Options(NamedTuple):
    window_left: int = UNBOUNDED  # below 2³⁰
    window_right: int = UNBOUNDED  # 0 is causal
    top_left: bool = False
    scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    dropout_p: float = 0.0


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    given: tuple[str, ...]  # any of "packed", "mask", "bias", "bias_grad", "alibi", "relative"
    options: Options

    @staticmethod
    def of(inputs: Inputs, options: Options, bias_grad: bool = False) -> "Request":
        query, key, value = inputs.query, inputs.key, inputs.value
        present = (
            ("packed", inputs.cu_seqlens_q is not None),
            ("mask", inputs.mask is not None),
            ("bias", inputs.bias is not None),
            ("bias_grad", bias_grad),
            ("alibi", inputs.alibi_slopes is not None),
            ("relative", inputs.relative_bias is not None),
        )
        given = tuple([name for name, is_present in present if is_present])
        sizes = query.shape[1], key.shape[1], query.shape[-1], value.shape[-1]
        return Request(query.device, query.dtype, *sizes, given, options)

    def kind(self) -> interface.Kind:
        o = self.options
        present = (
            ("dropout", o.dropout_p > 0),
            ("causal", o.window_right == 0),
            ("window", o.window_left != UNBOUNDED or o.window_right > 0),
            ("softcap", o.softcap > 0),
            ("grouped", self.heads != self.key_heads),
        )
        features = self.given + tuple([name for name, is_present in present if is_present])
        head_size = max(operator.index(self.key_size), operator.index(self.value_size))
        return interface.Kind(OP, self.device, self.dtype, head_size, features)


class Plan(interface.Plan):
    request: Request

    def empty_stats(self, inputs: Inputs) -> Tensor:
        return inputs.query.new_empty(*inputs.query.shape[:-1], 2, dtype=torch.float32)

    def forward(self, inputs: Inputs, out: Tensor, remainder: Tensor | None, stats: Tensor) -> None:
        """Results have a last stride of 1.

        `remainder`, with the dtype and strides of `out`, takes what rounding `out` lost: the
        backward pass needs rowsum(dO·O) from the unrounded output. `stats` is contiguous fp32
        [*out.shape[:-1], 2], for the back end's own use: a row's maximum and its sum stay apart,
        because a huge maximum would swallow the sum's logarithm.
        """
        raise NotImplementedError

    def backward(
        self,
        inputs: Inputs,
        out: Tensor,
        remainder: Tensor | None,
        stats: Tensor,
        grad_out: Tensor,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        grad_bias: Tensor | None,
        grad_relative_bias: Tensor | None = None,
    ) -> None:
        """`grad_out` has any strides. The three gradients have a last stride of 1, and unless a
        size is zero they may be slices of one matrix.

        `grad_bias` is contiguous fp32 in the bias's shape, whose last size is then Lk. It takes
        the sum over the axes along which the bias is broadcast. `grad_relative_bias` is laid out
        as its table. These two alone arrive zeroed.
        """
        raise NotImplementedError


def empty_outputs(
    query: Tensor, value: Tensor, keep_remainder: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    out = empty_like_heads(query, value.shape[-1])
    remainder = torch.empty_like(out) if keep_remainder else None
    return out, remainder, out.new_empty(*out.shape[:-1], 2, dtype=torch.float32)


def empty_like_heads(tensor: Tensor, width: int) -> Tensor:
    """A dense tensor with the rows of `tensor`, token-major in memory if `tensor` is.

    Merging the heads of the result, or of a gradient, then needs no copy.
    """
    strides = tensor.stride()
    if len(strides) == 4 and strides[1] < strides[2]:
        batch, heads, length, _ = tensor.shape
        strides = (length * heads * width, width, heads * width, 1)
        return tensor.new_empty_strided((batch, heads, length, width), strides)
    return tensor.new_empty(*tensor.shape[:-1], width)


def formula(inputs: Inputs, options: Options) -> Tensor:
    if inputs.cu_seqlens_q is None or inputs.cu_seqlens_k is None:
        return formula_with_weights(inputs, options)[0]

    def attend(queries: slice, keys: slice) -> Tensor:
        sequence = replaced(
            inputs,
            query=inputs.query[queries].transpose(0, 1)[None],
            key=inputs.key[keys].transpose(0, 1)[None],
            value=inputs.value[keys].transpose(0, 1)[None],
        )
        return formula_with_weights(sequence, options)[0][0].transpose(0, 1)

    query_offsets, key_offsets = inputs.cu_seqlens_q.tolist(), inputs.cu_seqlens_k.tolist()
    sequences = zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)
    # The empty first piece keeps the result in the graph when there is no sequence.
    pieces = [attend(slice(0), slice(0))] + [attend(slice(*q), slice(*k)) for q, k in sequences]
    outside = query_offsets[0], len(inputs.query) - query_offsets[-1]
    return F.pad(torch.cat(pieces), (0, 0, 0, 0, *outside))


def packed_formula_for_export(inputs: Inputs, options: Options) -> Tensor:
    """All the tokens as one masked row, since a graph cannot loop over the offsets."""

    def locate(tokens: Tensor, offsets: Any) -> tuple[Tensor, Tensor]:
        """Each token's sequence, counted from 1, and its place counted back from that one's end."""
        rows = torch.arange(tokens.shape[0], device=tokens.device)
        sequence = (rows[:, None] >= offsets).long().sum(1)
        return sequence, rows - torch.cat([offsets, offsets[-1:]])[sequence]

    query_sequence, query_place = locate(inputs.query, inputs.cu_seqlens_q)
    key_sequence, key_place = locate(inputs.key, inputs.cu_seqlens_k)
    mask = (query_sequence[:, None] == key_sequence) & (key_sequence > 0) & (key_place < 0)
    packed = inputs.query, inputs.key, inputs.value
    query, key, value = (tokens.transpose(0, 1)[None] for tokens in packed)
    row = replaced(inputs, query=query, key=key, value=value, mask=mask)
    return formula_with_weights(row, options, key_place - query_place[:, None])[0][0].transpose(
        0, 1
    )


def formula_with_weights(
    inputs: Inputs, options: Options, ahead: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`ahead` is j − p for each pair, where the lengths do not give it."""
    o, dtype = options, inputs.query.dtype
    query, key, value = widen(inputs.query), widen(inputs.key), widen(inputs.value)
    if query.shape[1] != key.shape[1]:
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)

    if ahead is None:
        query_length, key_length = query.shape[2], key.shape[2]
        position = torch.arange(query_length, device=query.device)[:, None]
        if not o.top_left:
            position = position + (key_length - query_length)
        ahead = torch.arange(key_length, device=query.device) - position
    allowed = torch.ones_like(ahead, dtype=torch.bool)
    if o.window_left != UNBOUNDED:
        allowed = allowed & (ahead >= -o.window_left)
    if o.window_right != UNBOUNDED:
        allowed = allowed & (ahead <= o.window_right)
    if inputs.mask is not None:
        allowed = allowed & inputs.mask
    if inputs.bias is not None:
        allowed = allowed & (inputs.bias != -math.inf)
    relative = None
    if inputs.relative_bias is not None:
        radius = inputs.relative_bias.shape[1] // 2
        columns = radius + ahead.clamp(-radius, radius)
        # Unlike indexing, this sums its gradient in a fixed order.
        relative = inputs.relative_bias.index_select(1, columns.flatten()).unflatten(1, ahead.shape)
        allowed = allowed & (relative != -math.inf)

    # A weight of zero would not cancel a NaN in a key that nobody attends to.
    key_is_seen = allowed.any(-2)[..., None]
    key, value = key.where(key_is_seen, 0), value.where(key_is_seen, 0)

    with _without_autocast(query.device):
        scores = query @ key.transpose(2, 3) * o.scale
        if o.softcap:
            scores = o.softcap * torch.tanh(scores / o.softcap)
        if inputs.bias is not None:
            scores = scores + inputs.bias
        if relative is not None:
            scores = scores + relative
        if inputs.alibi_slopes is not None:
            scores = scores - inputs.alibi_slopes[:, None, None].to(scores.dtype) * ahead.abs()
        row_has_key = allowed.any(-1, keepdim=True)
        scores = scores.where(allowed, -math.inf).where(row_has_key, 0)
        weights = dropout(scores.softmax(-1).where(row_has_key, 0), o.dropout_p)
        return (weights @ value).to(dtype), weights.to(dtype)


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    # torch 2.8 cannot trace the question.
    if device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


# The lengths of a trial's queries, which fill no tile. Each sequence has a few more keys.
_LENGTHS = {False: (135,) * 2, True: (37,) * 4}
_PACKED_LENGTHS = {False: (95, 0, 175), True: (5, 0, 70, 17, 33, 1, 40, 9)}
_MORE_KEYS, _ROWS_OUTSIDE = 15, 7


def trial(t: Trial) -> None:
    terms = tuple(term for term in ("mask", "bias") if term in t.kind.features)
    every_case = (Case(s, True, p) for s in (False, True) for p in dict.fromkeys(((), terms)))
    for case in [t.kind.case] if t.kind.case else every_case:
        inputs, options = _example(t, case)
        plan = t.backend.plan(Request.of(inputs, options, "bias_grad" in t.kind.features))
        _compare(t, plan, inputs, case.trains)


def _example(t: Trial, case: Case) -> tuple[Inputs, Options]:
    features, size = t.kind.features, max(1, t.kind.head_size)
    heads, key_heads = 2, 1 if "grouped" in features else 2
    lengths = torch.tensor((_PACKED_LENGTHS if "packed" in features else _LENGTHS)[case.short])
    key_lengths = lengths + _MORE_KEYS * (lengths > 0)
    batch, queries, keys = len(lengths), int(lengths.max()), int(key_lengths.max())

    def rows(lengths: Tensor, heads: int) -> Tensor:
        if "packed" in features:
            return t.noise(int(lengths.sum()) + _ROWS_OUTSIDE, heads, size)
        return t.noise(batch, int(lengths[0]), heads, size).transpose(1, 2)

    tensors = rows(lengths, heads), rows(key_lengths, key_heads), rows(key_lengths, key_heads)
    given: dict[str, Any] = {"seed": t.seed}
    if "packed" in features:
        for side, each, longest in (("q", lengths, queries), ("k", key_lengths, keys)):
            offsets = F.pad(each.cumsum(0), (1, 0)).int()
            given |= {f"cu_seqlens_{side}": t.place(offsets), f"max_seqlen_{side}": longest}
    if "mask" in features:
        real = torch.tensor([keys, keys // 2] * (batch // 2)).view(-1, 1, 1, 1)
        given["mask"] = t.place(torch.arange(keys) < real)
        if "mask" in case.by_pair:
            given["mask"] = given["mask"] & (t.noise(queries, keys) > -0.5)
    if "bias" in features:
        given["bias"] = t.noise(1, heads, queries if "bias" in case.by_pair else 1, keys)
    if "alibi" in features:
        given["alibi_slopes"] = t.place(torch.tensor([0.05, 0.01], dtype=torch.float32))
    if "relative" in features:  # some tiles lie wholly beyond its radius
        given["relative_bias"] = t.noise(heads, 2 * 20 + 1).float()
    return Inputs(*tensors, **given), Options(
        window_left=queries // 2 if "window" in features else UNBOUNDED,
        window_right=0 if "causal" in features else 9 if "window" in features else UNBOUNDED,
        scale=size**-0.5,
        softcap=5.0 if "softcap" in features else 0.0,
        dropout_p=t.dropout_p,
    )


def _compare(t: Trial, plan: Plan, inputs: Inputs, trains: bool) -> None:
    query, key, value = map(exact, inputs[:3])
    bias, table = (None if x is None else exact(x) for x in (inputs.bias, inputs.relative_bias))
    fields: list[Any] = [field.cpu() if isinstance(field, Tensor) else field for field in inputs]
    # Attention over one-hot values gives the weights, dense or packed.
    packed = inputs.cu_seqlens_q is not None
    keys = key.shape[0 if packed else 2]
    one_hot = torch.eye(keys, dtype=torch.float64)
    one_hot = (one_hot[:, None] if packed else one_hot).expand(*key.shape[:-1], keys)
    wide = Inputs(*fields)._replace(
        query=query, key=key, value=one_hot, bias=bias, relative_bias=table
    )
    weights = formula(wide, plan.request.options._replace(dropout_p=0.0))
    if t.dropout_p:
        revealed = _own_weights(plan, inputs, one_hot, trains)
        weights = weights * t.dropout_factors(revealed, weights > 1e-4)
    shared = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    expected = torch.einsum("qhk,khd->qhd" if packed else "bhqk,bhkd->bhqd", weights, shared)
    out, remainder, stats = _run(plan, inputs, trains)
    t.compare("the output", out, expected)
    if not trains:
        return

    grad_out = t.noise(*out.shape)
    dq, dk, dv = (empty_like_heads(x, x.shape[-1]).fill_(math.nan) for x in inputs[:3])
    grad_bias, grad_table = (
        torch.zeros_like(term, dtype=torch.float32)
        if term is not None and feature in t.kind.features
        else None
        for term, feature in ((inputs.bias, "bias_grad"), (inputs.relative_bias, "relative"))
    )
    plan.backward(inputs, out, remainder, stats, grad_out, dq, dk, dv, grad_bias, grad_table)
    grads = {"q": dq, "k": dk, "v": dv, "bias": grad_bias, "relative_bias": grad_table}
    t.compare_gradients(expected, grad_out, (query, key, value, bias, table), **grads)


def _run(plan: Plan, inputs: Inputs, trains: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    keep_remainder = trains and inputs.query.dtype != torch.float32
    out, remainder, _ = empty_outputs(inputs.query, inputs.value, keep_remainder)
    stats = plan.empty_stats(inputs)
    plan.forward(inputs, out.fill_(math.nan), remainder, stats)
    return out, remainder, stats


def _own_weights(plan: Plan, inputs: Inputs, one_hot: Tensor, trains: bool) -> Tensor:
    """The kernel's, after dropout, for as many keys at a time as a value has elements."""
    pieces = []
    for piece in one_hot.split(inputs.value.shape[-1], -1):
        value = torch.zeros_like(inputs.value)
        value[..., : piece.shape[-1]] = piece.to(value)
        pieces.append(_run(plan, inputs._replace(value=value), trains)[0][..., : piece.shape[-1]])
    return torch.cat(pieces, -1)
