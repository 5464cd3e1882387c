"""A list of layers that, during a packed call, hands out stand-ins which pack their tokens.

A stand-in takes and returns padded tensors wherever there is code between the layers, so that code
needs no change. Whatever wraps a layer (checkpointing, FSDP, a compiler) lies inside it.
"""

import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastformer.blocks.hook_watch import Place
from fastformer.blocks.layout import Layout
from fastformer.huggingface.internals import recorded_outputs
from fastformer.huggingface.masks import LazyMask, demands
from fastformer.huggingface.packing.arguments import Arguments, LayerPlan, Tokens
from fastformer.huggingface.packing.chaining import only_chains
from fastformer.huggingface.packing.kept import Reads, count_and_test, kept_positions


class StackPlan(NamedTuple):
    layers: dict[int, LayerPlan]
    causal: bool | None
    additive: bool  # its mask is added to the scores
    packs_memory: bool = False  # so it gains even where its own tokens have no padding


class Call:
    """One call of an outermost model. With no plans, everything within it runs as stock."""

    def __init__(self, plans: dict[Any, StackPlan], reads: Reads, keeps_states: bool) -> None:
        self.plans, self.reads = plans, reads
        self.keeps_states = keeps_states  # the caller gets each layer's output
        # Of the innermost model that is running: its real tokens, and each stack's packing.
        self.real: Tensor | None = None
        self.tokens: dict[nn.Module, Tokens | None] = {}
        self.autograd: tuple[bool, Any] | None = None  # as it was when that model was entered
        self.real_at_head: Tensor | None = None
        self.remark: str | None = None
        self.new_hooks: list[Place] = []
        self.chained: dict[nn.Module, range] = {}  # layers whose output only the next one sees

    def run(
        self, stack: nn.Module, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        plan = self.plans[stack].layers.get(index)
        arguments: Arguments = dict(enumerate(args))
        arguments.update(kwargs.items())
        tokens = self.tokens.get(stack)
        is_packed = tokens is not None and len(args) > 0 and args[0] is tokens.packed
        if plan is None or plan.hidden not in arguments or arguments.get(plan.mask) is None:
            if tokens is not None and is_packed:
                args = tokens.layout.unpack(args[0].squeeze(0)), *args[1:]
            return layer(*args, **kwargs)
        if not is_packed and autograd_state() != self.autograd:
            # The backward pass will repeat this very call, when what it shares with others is gone.
            self.remark = "its own code checkpoints its layers, or turns their gradients off"
            return layer(*args, **kwargs)
        hidden: Any = arguments[plan.hidden]
        if stack not in self.tokens:
            self.tokens[stack] = self.start(self.plans[stack], hidden, arguments[plan.mask])
        tokens = self.tokens[stack]
        if tokens is None or not (is_packed or hidden.shape[:2] == tokens.layout[:2]):
            return layer(*args, **kwargs)

        layout, changed = tokens.layout, {}
        for slot, conversion in plan.conversions:
            if (value := arguments.get(slot)) is not None:
                if id(value) not in tokens.converted:
                    tokens.converted[id(value)] = value, conversion(tokens, value, arguments)
                changed[slot] = tokens.converted[id(value)][1]
        if is_packed or (hidden is tokens.padded and tokens.is_unchanged()):
            packed: Any = tokens.packed
        else:
            if self.keeps_states and tokens.padded is None:  # the first state gets zeros too
                hidden = layout.unpack(layout.pack(hidden))
            packed = layout.pack(hidden)[None]
        changed[plan.hidden] = packed
        args, kwargs = list(args), dict(kwargs)
        for slot, value in changed.items():
            given: Any = args if isinstance(slot, int) else kwargs
            given[slot] = value

        records = tokens.records
        before = {name: len(entries) for name, entries in records.items()} if records else None
        outputs = layer(*args, **kwargs)
        out = outputs if isinstance(outputs, Tensor) else outputs[0]
        is_seen = records or self.keeps_states or index not in self.chained.get(stack, ())
        if out is outputs and not is_seen:
            tokens.padded, tokens.packed = None, out
            return out
        padded = layout.unpack(out.squeeze(0))
        if before:
            _unpack_records(records, before, layout, {id(packed): hidden, id(out): padded})
        # States that the caller gets must lie on the way to the loss, as it may ask their gradient.
        reusable = not (self.keeps_states or padded.is_inference())
        tokens.padded, tokens.packed = padded, out
        tokens.version = padded._version if reusable else None
        return padded if out is outputs else type(outputs)((padded, *outputs[1:]))

    def start(self, plan: StackPlan, hidden: Tensor, mask: Tensor) -> Tokens | None:
        """None if there is nothing to skip."""
        real, reads = self.real, self.reads
        if real is not None:
            if real.shape != hidden.shape[:2]:
                return None
            real = real.to(hidden.device)
        elif "router_logits" in recorded_outputs():  # given no mask, their loss counts everything
            return None
        if isinstance(mask, LazyMask) and mask.description.cu_seqlens is not None:
            return None
        found = kept_positions(real, reads, plan.causal, plan.additive or demands.met_eager)
        if found is None and plan.packs_memory:
            found = (hidden.new_ones(hidden.shape[:2], dtype=torch.bool),) * 2
        if found is None or found[0].shape != hidden.shape[:2]:
            return None
        if plan.causal is not False or not reads.has_decoder:
            self.real_at_head = real
        return self.pack(found[0].to(hidden.device), found[1].to(hidden.device), plan.packs_memory)

    def pack(self, kept: Tensor, keys: Tensor, even_if_full: bool) -> Tokens | None:
        count, plain = count_and_test(kept, keys)
        if count == 0 or (count == kept.numel() and not even_if_full):
            return None
        return Tokens(Layout.packed(kept, count), plain)


def autograd_state() -> tuple[bool, Any]:
    """Either kind of checkpointing changes it."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


class _Active(threading.local):
    call: Call | None = None


active = _Active()


class Stack(nn.Module):
    """Goes in front of `nn.ModuleList`."""

    def __iter__(self) -> Iterator[Any]:
        call = None if torch.compiler.is_compiling() else active.call
        if call is None or self not in call.plans:
            return iter(self._modules.values())
        return iter(self._stand_ins(call, slice(None)))

    def __getitem__(self, index: Any) -> Any:
        call = None if torch.compiler.is_compiling() else active.call
        if call is None or self not in call.plans:
            return super().__getitem__(index)  # type: ignore[misc]
        if isinstance(index, slice):
            return self._stand_ins(call, index)
        call.chained.pop(self, None)
        index = range(len(self._modules))[index]
        return _StandIn((call, self, index, self._modules[str(index)]))

    def _stand_ins(self, call: Call, part: slice) -> list["_StandIn"]:
        asker, layers = sys._getframe(2), list(self._modules.values())
        places = range(len(layers))[part]
        call.chained[self] = places[: -1 if only_chains(asker.f_code, asker.f_lineno) else 0]
        return [_StandIn((call, self, index, layers[index])) for index in places]


class _StandIn:
    """Passes for its layer, except when it is called."""

    def __init__(self, place: tuple[Call, nn.Module, int, Any]) -> None:
        self.__dict__["_place"] = place

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, stack, index, layer = self._place
        return call.run(stack, index, layer, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._place[3], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._place[3], name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._place[3])


def _unpack_records(
    records: dict[str, Any], before: dict[str, int], layout: Layout, known: dict[int, Tensor]
) -> None:
    """transformers' hooks sit inside the layer. Attention weights come padded already."""
    count = layout.slots()[1].shape[0]
    for name, entries in records.items():
        if not isinstance(entries, list) or name.endswith("attentions"):
            continue
        for i in range(before[name], len(entries)):
            entry = entries[i]
            if id(entry) in known:
                entries[i] = known[id(entry)]
            elif isinstance(entry, Tensor) and entry.ndim > 2 and entry.shape[:2] == (1, count):
                entries[i] = layout.unpack(entry[0])
            elif isinstance(entry, Tensor) and entry.shape[:1] == (count,):  # a router's logits
                entries[i] = layout.unpack(entry).flatten(0, 1)
