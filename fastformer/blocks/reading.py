"""Reads a layer's parameters and settings off its modules, if all of them are plain.

This happens on every call, since FSDP and peft swap parameters and hooks arrive at any time. So it
is one loop that calls as few Python functions as it can.
"""

import functools
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn

from fastformer.backends import activations
from fastformer.blocks import leaves, lora
from fastformer.blocks.spec import Attention, Block, Dropout, FeedForward, Rate, Weights


class _Role(Enum):
    LINEAR = auto()
    WEIGHTS = auto()
    NORM = auto()
    DROPOUT = auto()
    ACTIVATION = auto()
    VALUE = auto()


_LINEAR, _WEIGHTS, _NORM, _DROPOUT, _ACTIVATION, _VALUE = _Role


class _Read(NamedTuple):
    key: Any  # the path, or the `Weights`, in the spec
    role: _Role
    modules: tuple[str, ...]  # from the layer down
    names: tuple[str, ...] = ()  # attributes of the last of those


class Reading(NamedTuple):
    """One fact for each part. Those of projections and norms begin with their weight's place among
    the parameters, which their bias follows. A bias, or a norm's weight, may be None.
    """

    facts: tuple[Any, ...]
    parameters: list[Any]

    def by_path(self, block: Block) -> dict[Any, Any]:
        return {each.key: fact for each, fact in zip(_reads(block), self.facts, strict=True)}


def read(block: Block, layer: nn.Module) -> Reading | None:
    facts: list[Any] = []
    parameters: list[Any] = []
    if any(leaves.GLOBAL_HOOKS):
        return None
    try:
        for _, role, path, names in _reads(block):
            module: Any = layer
            for name in path:
                module = module._modules[name]
            if role is _VALUE:
                facts.append(getattr(module, names[0]))
                continue
            if role is _ACTIVATION:
                if names[0] not in module._modules:
                    facts.append(activations.NAMES[getattr(module, names[0])])
                    continue
                module = module._modules[names[0]]

            kind, state = type(module), module.__dict__
            if any(leaves.hooks_of(state)) or "forward" in state:
                return None
            if role is _LINEAR:
                if kind not in leaves.LINEARS:
                    facts.append(lora.read(module, parameters))
                    continue
                facts.append((len(parameters), leaves.LINEARS[kind], None))
            elif role is _WEIGHTS:
                facts.append((len(parameters), False, None))
            elif role is _NORM:
                norm = leaves.NORMS[kind]
                facts.append(
                    (len(parameters), norm, state.get("normalized_shape"), state[norm.eps])
                )
                if not norm.centred:
                    own = state["_parameters"]
                    parameters += own["weight"] if "weight" in own else state["weight"], None
                    continue
            elif role is _DROPOUT:
                if kind not in leaves.DROPOUTS:
                    return None
                facts.append(state["p"] if state["training"] else 0.0)
                continue
            else:
                tanh = kind is nn.GELU and state["approximate"] == "tanh"
                facts.append("gelu_tanh" if tanh else activations.NAMES[kind])
                continue
            # FSDP puts plain tensors in the parameters' place.
            own = state["_parameters"]
            for name in names:
                parameters.append(own[name] if name in own else state[name])
    except (KeyError, AttributeError, TypeError):  # some part is not what the spec expects
        return None
    return Reading(tuple(facts), parameters)


@functools.cache
def _reads(block: Block) -> tuple[_Read, ...]:
    return tuple(dict.fromkeys(_parts(block)))


def _parts(block: Block) -> Iterator[_Read]:
    def module(path: str, role: _Role) -> _Read:
        return _Read(path, role, _split(path), ("weight", "bias"))

    def attribute(path: str, role: _Role = _VALUE) -> _Read:
        names = _split(path)
        return _Read(path, role, names[:-1], names[-1:])

    def dropout(spec: Dropout) -> Iterator[_Read]:
        if isinstance(spec, Rate):
            yield attribute(spec.path)
            yield attribute(training_flag(spec))
        elif spec is not None:
            yield module(spec, _DROPOUT)

    for step in block.steps:
        body = step.body
        if isinstance(body, Attention):
            for each in body.inputs:
                if isinstance(each, Weights):
                    yield _Read(each, _WEIGHTS, _split(each.module), (each.weight, each.bias))
                else:
                    yield module(each, _LINEAR)
            yield attribute(body.head_size)
            yield from (attribute(v) for v in (body.scale, body.softcap) if isinstance(v, str))
            yield from (module(norm, _NORM) for norm in body.head_norms or ())
        else:
            inputs = (body.input,) if isinstance(body, FeedForward) else body.inputs
            yield from (module(each, _LINEAR) for each in inputs)
            if isinstance(body.activation, str):
                yield attribute(body.activation, _ACTIVATION)
        yield module(body.output, _LINEAR)
        yield from dropout(body.dropout)
        yield from dropout(step.dropout)
        yield from (
            module(norm, _NORM) for norm in (step.pre, step.inner, step.post) if norm is not None
        )
    if block.closing is not None:
        yield module(block.closing, _NORM)


def training_flag(rate: Rate) -> str:
    return f"{rate.owner}.training".lstrip(".")


def _split(path: str) -> tuple[str, ...]:
    return tuple(path.split(".")) if path else ()
