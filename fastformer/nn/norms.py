"""RMSNorm, however its class spells it: Llama's, T5's, Gemma's with 1 + weight, or torch's."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.blocks.leaves import NormKind
from fastformer.nn import chains, shortcuts
from fastformer.ops.arguments import autocast_dtype
from fastformer.ops.rms_norm import add_offset_rms_norm
from fastformer.structure import trials
from fastformer.structure.links import number_at
from fastformer.structure.matcher import Matcher
from fastformer.structure.symbolic import Node, Rules, Trace, Unknown


class RMSNorm(chains.Twin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the formula with its neighbours.
        looks = not (kwargs or torch.compiler.is_compiling()) and chains.is_worth_a_look(args)
        match = _KINDS.match_tensors(self, 1) if looks and len(args) == 1 else None
        if match is None or not _fits(args[0], self.weight):
            return super().forward(*args, **kwargs)
        tensors: Any = args[0], self.weight
        offset, eps = match[0].offset, getattr(self, match[0].eps)
        out = add_offset_rms_norm(tensors[0], None, tensors[1], offset, eps=eps)
        return shortcuts.with_any_order(out, partial(_formula, offset, eps), *tensors)


def kind_of(module: nn.Module) -> NormKind | None:
    """None if it is no RMSNorm. If it is one, blocks know its class from now on."""
    if module._modules or not isinstance(getattr(module, "weight", None), Tensor):
        return None
    match = _KINDS.match_tensors(module, 1)
    return None if match is None else match[0]


def _fits(x: Tensor, weight: Any) -> bool:
    """Where dtypes are mixed, each family has its own rule for the result's."""
    if not shortcuts.is_ordinary(x) or type(weight) not in (Tensor, nn.Parameter):
        return False
    if x.dtype != torch.float32 and autocast_dtype(x.device) is not None:
        return False
    alike = (weight.shape, weight.dtype, weight.device) == (x.shape[-1:], x.dtype, x.device)
    return alike and x.is_contiguous()


def _formula(offset: float, eps: float, x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (unit * (offset + weight.float())).to(x.dtype)


def _read(trace: Trace, result: Any) -> NormKind:
    module = trace.modules[()]
    eps, offset = _settings(result, trace.inputs.get(0))
    # A block goes by the class alone, so no setting may have decided a branch.
    if eps is None or "." in eps or trace.conditions.values or module.weight.dim() != 1:  # type: ignore[operator]
        raise Unknown("the norm has further settings")
    if any(value_type is type(None) for *_, value_type in trace.conditions.types):
        raise Unknown("the norm has optional parts")
    if any(test.op != "eq" for test in trace.dtypes_ruled_out):
        raise Unknown("the norm does more to mixed dtypes")
    kind = NormKind(False, eps, offset)
    if not _holds_in_each_dtype(module, kind):
        raise Unknown("the norm gives another dtype")
    leaves.NORMS[type(module)] = kind
    return kind


def _settings(result: Any, x: Node | None) -> tuple[str | None, float]:
    """The path of eps, and what is added to the weight."""
    match result:
        case Node("call", (Node("global", (F.rms_norm,)), same, _, weight, eps), keywords):
            if same is x and _offset(weight) == 0 and not keywords:
                return number_at(eps), 0.0
    for weight, unit in _operands(result, "mul"):
        for same, factor in _operands(unit, "mul"):
            match factor, _offset(weight):
                case Node("call", (Node("global", (torch.rsqrt,)), total)), float(offset):
                    for mean, eps in _operands(total, "add"):
                        if same is x is _mean_square_of(mean):
                            return number_at(eps), offset
    raise Unknown("not an RMSNorm")


def _offset(weight: Any) -> float | None:
    for term, offset in ((weight, 0), *_operands(weight, "add")):
        match term, offset:
            case Node("part", (("weight",), Tensor())), int() | float():
                return float(offset)
    return None


def _mean_square_of(node: Any) -> Any:
    match node:
        case Node("call", (Node("attribute", (square, "mean")), *axes), keywords):
            if dict(zip(("dim", "keepdim"), axes, strict=False)) | keywords == _LAST_AXIS:
                match square:
                    case (
                        Node("call", (Node("attribute", (x, "pow")), 2))
                        | Node("call", (Node("attribute", (x, "square")),))
                        | Node("pow", (x, 2))
                    ):
                        return _uncast(x)
    return None


def _operands(node: Any, op: str) -> list[tuple[Any, Any]]:
    """In both orders, or none if the node is another operation."""
    node = _uncast(node)
    if not (isinstance(node, Node) and node.op == op):
        return []
    first, second = map(_uncast, node.args)
    return [(first, second), (second, first)]


def _uncast(node: Any) -> Any:
    match node:
        case Node("call", (Node("attribute", (x, "float" | "type_as")), *_)):
            return _uncast(x)
        case Node("call", (Node("attribute", (x, "to")), *args), keywords):
            match [*args, *keywords.values()]:
                case [Node("global", (torch.float32,)) | Node("attribute", (_, "dtype"))]:
                    return _uncast(x)
    return node


def _holds_in_each_dtype(module: nn.Module, kind: NormKind) -> bool:
    """A dataflow has no dtypes, and leaves out the branches that test them."""
    stand_in: Any = copy.copy(module)
    vars(stand_in).pop("forward", None)
    width = getattr(module, "normalized_shape", (16,))[-1]
    with trials.unseen():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            x, weight = (
                trials.scattered(1, 3, width).to(dtype),
                trials.scattered(2, width).to(dtype),
            )
            vars(stand_in)["weight"] = weight
            owner: Any = super(RMSNorm, stand_in) if isinstance(module, RMSNorm) else stand_in
            try:
                out = owner.forward(x)
            except (RuntimeError, TypeError):
                return False
            expected = _formula(kind.offset, getattr(module, kind.eps), x, weight)
            if out.dtype != dtype or (out - expected).abs().max() > 16 * torch.finfo(dtype).eps:
                return False
    return True


_LAST_AXIS = {"dim": -1, "keepdim": True}
_KINDS = Matcher("forward", Rules(), _read)
