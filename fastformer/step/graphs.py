"""Finds the graph for a batch, or captures one and proves it.

A graph holds a forward and a backward pass, and no optimizer. So the passes of a proof change no
weight, and the rate, the optimizer's hooks and accumulation need nothing from it.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fastformer.backends import choice, tracing
from fastformer.ops import fixed_size, weight_copies
from fastformer.ops.checking import PLAIN_TENSORS, watcher
from fastformer.step import proof
from fastformer.step.batches import ROWS, Batch, Shape
from fastformer.step.card import Card
from fastformer.step.passes import Linears, Passes, Result
from fastformer.step.proof import Unfit
from fastformer.step.sizes import Size, Survey, round_shape, round_tokens

MOST_GRAPHS = 32
_MOST_NOTED = 4096  # sizes that have come up
_PARALLEL = ("torch.nn.parallel.", "torch.distributed.fsdp.", "deepspeed.")
Eagerly = Callable[[], Result]


@dataclass
class Graph:
    survey: Survey
    inputs: dict[str, Tensor]
    replay: Callable[[], None]
    result: Result  # which any graph's next replay may overwrite


@dataclass
class _Family:
    """What batches of one kind share."""

    graphs: list[Graph] = field(default_factory=list)
    packs: bool = True  # until a survey shows that padding costs the model much
    longest: Shape = field(default_factory=dict)
    paddable: set[str] = field(default_factory=set)  # axes along which padding was proven harmless


def obstacle(passes: Passes) -> str | None:
    """Why this model's steps are eager, before anything is tried."""
    state = passes.state
    for kind in dict.fromkeys(map(type, state.modules)):
        if any(base.__module__.startswith(_PARALLEL) for base in kind.__mro__):
            return f"{kind.__name__} works across devices"
    if any(each.device != passes.device for each in state.parameters):
        return "its parameters are on several devices"
    if not PLAIN_TENSORS.issuperset(map(type, state.trained)):
        return "it trains a tensor subclass"
    if any(each._post_accumulate_grad_hooks for each in state.trained):
        return "a hook acts on finished gradients"
    return None


class Graphs:
    """For one state of the model. Parameters have no `grad` when this runs, and get none."""

    def __init__(self, passes: Passes, card: Card) -> None:
        self.passes, self.card = passes, card
        self._config = getattr(passes.model, "config", None)
        self._families: dict[Hashable, _Family] = {}
        self._noted: set[Hashable] = set()
        self._leaves_weights_alone: bool | None = None  # as the first pass has shown

    def __len__(self) -> int:
        return sum(len(family.graphs) for family in self._families.values())

    def run(self, inputs: Mapping[str, Any], eagerly: Eagerly) -> Result | None:
        """None if the caller is to run this batch by `watching`."""
        if self._leaves_weights_alone is False:  # so a pass could not be repeated for a proof
            raise Unfit("its forward or backward pass changes its parameters")
        if watcher() or tracing.open_traces or fixed_size.sizes_for(self.passes.state.trained[0]):
            return None
        if (batch := Batch.of(inputs, self._config)) is None:
            return None
        kind = batch.kind(), choice.settings(self.passes.device)
        family = self._families.get(kind) or _Family()
        largest = round_shape(batch.shape, family.packs)
        for axis, size in batch.shape.items():
            family.longest[axis] = max(size, family.longest.get(axis, 0))
        graph = next((g for g in family.graphs if g.survey.size.suits(batch, largest)), None)
        try:
            if graph is not None:
                batch.fill(graph.inputs)
                if not family.paddable >= _padded_axes(batch, graph.survey.size):
                    self._prove_padding(family, batch, graph.inputs, graph.survey.again(), eagerly)
            elif self._is_worth_capturing(kind, batch, largest):
                self._families[kind] = family
                with self.card.aside():
                    graph = self._capture(family, batch, largest, eagerly)
                family.graphs.append(graph)
        except proof.Overflow:
            return None
        return None if graph is None else self._replay(graph)

    def watching(self, eagerly: Eagerly) -> Result:
        if self._leaves_weights_alone is not None:
            return eagerly()
        before, result = proof.checksums(self.passes.state.parameters), eagerly()
        self._leaves_weights_alone = before == proof.checksums(self.passes.state.parameters)
        return result

    def _is_worth_capturing(self, kind: Hashable, batch: Batch, shape: Shape) -> bool:
        """A size that comes up only once, as an epoch's last batch may, would not repay it."""
        size = kind, *shape.values(), *map(round_tokens, batch.tokens.values())
        is_known = size in self._noted
        if len(self._noted) >= _MOST_NOTED:
            self._noted.clear()
        self._noted.add(size)
        return is_known and bool(self._leaves_weights_alone) and len(self) < MOST_GRAPHS

    def _capture(self, family: _Family, batch: Batch, largest: Shape, eagerly: Eagerly) -> Graph:
        # No longer than the model is known to take: on a card, a position out of range is fatal.
        stated = getattr(self._config, "max_position_embeddings", None) or 0
        shape = {
            axis: size if axis == ROWS else min(size, max(stated, family.longest[axis]))
            for axis, size in largest.items()
        }
        passes, card, survey = self.passes, self.card, Survey(batch, shape)
        inputs = batch.buffers(shape, passes.device)
        batch.fill(inputs)
        linears = self._prove_padding(family, batch, inputs, survey, eagerly)
        if family.packs and not self._packs(batch, inputs, survey.size, linears):
            family.packs = False
            return self._capture(family, batch, round_shape(batch.shape, False), eagerly)

        def run() -> Result:
            return self._at_fixed_size(inputs | batch.constants, survey.again(), Linears())

        with passes.state.undone(passes.device):
            generators, expected = card.host_generators(), run()
            if card.host_generators() != generators:
                raise Unfit("it draws random numbers on the host, which a replay would not")
        proof.check_finite(expected)
        with passes.state.undone(passes.device):
            replay, result = card.capture(run)
        # Were the gradients owned, each graph would keep a set of its own in the pool.
        result = Result(result.loss, [g if g is None else card.borrow(g) for g in result.gradients])
        graph = Graph(survey, inputs, replay, result)
        with passes.state.undone(passes.device):
            proof.compare(passes, self._replay(graph), expected, "a graph's replay changes")
        return graph

    def _prove_padding(
        self,
        family: _Family,
        batch: Batch,
        inputs: dict[str, Tensor],
        survey: Survey,
        eagerly: Eagerly,
    ) -> Linears:
        """Without dropout, whose masks depend on the shapes."""
        state, device, linears = self.passes.state, self.passes.device, Linears()
        with state.without_dropout():
            with state.undone(device):
                expected = eagerly()
            proof.check_finite(expected)
            with state.undone(device):
                actual = self._at_fixed_size(inputs | batch.constants, survey, linears)
        proof.compare(self.passes, actual, expected, "more padding changes")
        family.paddable |= _padded_axes(batch, survey.size)
        return linears

    def _packs(self, batch: Batch, inputs: dict[str, Tensor], size: Size, linears: Linears) -> bool:
        """Whether the padding is skipped, also by a head as large as a vocabulary."""
        padded = {inputs[mask].shape for mask in batch.tokens}
        work = sum(weights for shape, weights in linears.seen if shape[:-1] in padded)
        total = sum(each.numel() for each in self.passes.state.parameters)
        return size.limits.keys() >= batch.tokens.keys() and work < 0.02 * total

    def _at_fixed_size(self, inputs: dict[str, Any], survey: Survey, linears: Linears) -> Result:
        with fixed_size.using(survey):
            return self.passes.apart(inputs, linears)

    def _replay(self, graph: Graph) -> Result:
        if copies := weight_copies.active.copies:
            copies.refresh()
        graph.replay()
        return Result(graph.result.loss.clone(), graph.result.gradients)


def _padded_axes(batch: Batch, size: Size) -> set[str]:
    return {axis for axis, length in size.shape.items() if length > batch.shape[axis]}
