"""Language models that, in training, go from hidden states to the loss without the logits."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.utils import ModelOutput

from fastformer.blocks.leaves import is_intercepted, is_plain, is_plain_linear
from fastformer.huggingface.deferred_logits import DeferredLogits, Head
from fastformer.huggingface.internals import has_own_loss_function

# Only code from these is handed deferred logits. A custom autograd function would lose them.
_KNOWN_CODE = ("transformers.", "torch.nn.", "fastformer.")


class LanguageModel(nn.Module):
    """Goes in front of a stock class, whose own `forward` runs with its head deferred."""

    skip_logits = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The Trainer and peft read the stock signature, so each combined class gets its own."""
        super().__init_subclass__(**kwargs)
        if LanguageModel not in cls.__bases__ or "forward" in vars(cls):
            return
        stock_forward = cls.forward
        source = sys.modules[stock_forward.__module__]
        # `_intercept_in_graph` cannot stand in for nn.CrossEntropyLoss under that name.
        names = inspect.unwrap(stock_forward).__code__.co_names
        compiles = "CrossEntropyLoss" not in names or hasattr(source, "CrossEntropyLoss")
        position = list(inspect.signature(stock_forward).parameters).index("labels") - 1

        @functools.wraps(stock_forward)
        def forward(self: LanguageModel, *args: Any, **kwargs: Any) -> Any:
            labels = args[position] if position < len(args) else kwargs.get("labels")
            wanted = self.skip_logits and self.training and labels is not None
            if wanted and (compiles or not torch.compiler.is_compiling()):
                return _without_logits(self, stock_forward, source, args, kwargs)
            return stock_forward(self, *args, **kwargs)

        cls.forward = forward


def fused_classes(root: nn.Module) -> dict[type, type]:
    """The language models within `root`, but for those whose logits a larger one reads."""
    if not isinstance(root, PreTrainedModel) or not _is_known(_stock_forward(root)):
        return {k: v for child in root.children() for k, v in fused_classes(child).items()}
    takes_labels = "labels" in inspect.signature(type(root).forward).parameters
    if takes_labels and root.get_output_embeddings() is not None:
        return {type(root): LanguageModel}
    return {}


def _without_logits(
    model: Any,
    forward: Callable[..., Any],
    source: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    projection = model.get_output_embeddings()
    holders = _holders(model, projection)
    if reason := _obstacle(model, holders, projection, source):
        _warn(reason)
        return forward(model, *args, **kwargs)

    heads: list[Head] = []

    def defer(hidden_states: Tensor) -> DeferredLogits:
        heads.append(Head(projection, hidden_states))
        return heads[-1].defer()

    if torch.compiler.is_compiling():
        undo = _intercept_in_graph(holders[-1], projection, defer, source)
    else:
        projection.forward = defer
        undo = functools.partial(delattr, projection, "forward")
    try:
        outputs = forward(model, *args, **kwargs)
    finally:
        undo()
    skipped = len(heads) > 0 and all(head.gave_loss and not head.gave_logits for head in heads)
    if not skipped and any(head.gave_logits for head in heads):
        _warn(f"the loss of {type(model).__name__} needs them")
    elif not heads:
        _warn(f"{type(model).__name__} does not call its output embeddings")
    return _settle(outputs, skipped)


def _intercept_in_graph(
    holder: Any, projection: nn.Module, defer: Callable[..., Any], source: Any
) -> Callable[[], None]:
    """The compiler cannot take an attribute off a module again, so the whole module is replaced.

    It also puts a new CrossEntropyLoss straight into its graph, past __torch_function__.
    """
    name = next(name for name, child in holder._modules.items() if child is projection)
    holder._modules[name] = _StandIn(projection, defer)
    has_criterion = hasattr(source, "CrossEntropyLoss")
    if has_criterion:
        source.CrossEntropyLoss = _criterion

    def undo() -> None:
        holder._modules[name] = projection
        if has_criterion:
            source.CrossEntropyLoss = nn.CrossEntropyLoss

    return undo


class _StandIn:
    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module, self._call = module, call

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _criterion(*args: Any, **options: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda logits, target: F.cross_entropy(logits, target, *args, **options)


def _settle(outputs: Any, skipped: bool) -> Any:
    """Deferred logits are left out, as transformers leaves out any None, or else computed."""

    def settle(value: Any) -> Any:
        if isinstance(value, DeferredLogits):
            return None if skipped else value.compute()
        return value

    if isinstance(outputs, ModelOutput):
        return type(outputs)(**{name: settle(value) for name, value in outputs.items()})
    kept = (value for value in outputs if not (skipped and isinstance(value, DeferredLogits)))
    return tuple(settle(value) for value in kept)


def _obstacle(
    model: PreTrainedModel, holders: list[nn.Module], projection: nn.Module, source: Any
) -> str | None:
    if not holders or not is_plain_linear(projection):
        return "the last projection is wrapped, hooked or quantised"
    if any(is_intercepted(holder) or not _is_known(type(holder)) for holder in holders[1:]):
        return "the head is wrapped or hooked"
    criteria = [child for child in model.children() if isinstance(child, nn.CrossEntropyLoss)]
    if (
        has_own_loss_function(model)
        or _is_loss_patched(source.__name__)
        or not all(is_plain(criterion, nn.CrossEntropyLoss) for criterion in criteria)
    ):
        return "the loss function has been replaced or hooked"
    return None


@torch.compiler.assume_constant_result
def _is_loss_patched(modeling_module: str) -> bool:
    """Other libraries of kernels put theirs under these names."""
    criterion = getattr(sys.modules[modeling_module], "CrossEntropyLoss", nn.CrossEntropyLoss)
    return not all(map(_is_known, (F.cross_entropy, criterion, *LOSS_MAPPING.values())))


def _holders(module: nn.Module, inner: nn.Module) -> list[nn.Module]:
    """The modules that lead down to `inner`. Heads come last, so the search runs backwards."""
    for child in reversed(list(module.children())):
        if child is inner:
            return [module]
        if below := _holders(child, inner):
            return [module, *below]
    return []


def _stock_forward(model: nn.Module) -> Callable[..., Any]:
    return inspect.unwrap(type(model).forward)


def _is_known(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(_KNOWN_CODE)


def _warn(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"skip_logits has no effect, and logits are kept: {reason}", stacklevel=1)
