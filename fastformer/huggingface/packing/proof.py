"""A model is packed only after three passes over the probe.

1. Padded, keeping each layer's output and reading the roles of its arguments.
2. Packed. Each layer is compared with the first pass and then given that pass's output, so rounding
   never adds up, and the model's outputs can differ only if something reads the padding.
3. Packed, with NaN in one example. It must reach no other: a test that holds in any precision,
   however weak the leak.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import Cache

from fastformer.backends.tracing import unrecorded
from fastformer.blocks.examples import descendants, source_of
from fastformer.huggingface.packing.arguments import Tokens, Unpackable, is_causal, plan_layer
from fastformer.huggingface.packing.kept import Reads
from fastformer.huggingface.packing.own_attention import OwnAttention
from fastformer.huggingface.packing.probe import LENGTHS, ROWS, SPARE_ROW
from fastformer.huggingface.packing.relative import T5Attention
from fastformer.huggingface.packing.spans import ENDS, span_loss
from fastformer.huggingface.packing.stack import Call, Stack, StackPlan
from fastformer.huggingface.packing.watch import Watch
from fastformer.ops import fixed_size

# Their hooks gather or rebuild weights, or record outputs: the model cannot run without them.
_NEEDED_HOOKS = (
    *("torch.distributed.", "torch.nn.utils."),
    *("accelerate.", "deepspeed.", "fastformer.", "transformers."),
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LARGEST_STATE = 2**20  # a larger buffer is a weight or a table, and is not copied
_one_at_a_time = threading.RLock()


class Verdict(NamedTuple):
    plans: dict[int, StackPlan]  # by a stack's place among the model's
    pools: bool = False  # the head gives one result for each example
    refusal: str | None = None


def prove(
    model: nn.Module,
    make_probe: Callable[[], dict[str, Any]],
    run: Callable[[Call, dict[str, Any]], Any],
    reads: Callable[[dict[str, Any], bool], Reads],
) -> Verdict:
    """`run` calls the model on the probe, and `reads` is told whether its head pools."""
    modules = descendants(model)
    stacks = [module for module in modules if isinstance(module, Stack)]
    try:
        probe = make_probe()
        device = next(value.device for value in probe.values() if isinstance(value, Tensor))
        with _one_at_a_time, _undisturbed(modules, device):
            padded = _Padded(stacks)
            expected = run(padded, probe)
            if descendants(model) != modules:
                raise Unpackable("the model rebuilds its layers to suit a batch")
            if not padded.plans_found:
                return Verdict({}, refusal=padded.finding)
            for stack in padded.plans_found.keys() & padded.refused.keys():
                raise Unpackable(padded.refused[stack])
            pools = any(map(_is_pooled, tree_leaves(expected)))
            sizes = {size for parameter in model.parameters() for size in parameter.shape}
            packed = _Compared(padded, reads(probe, pools), sizes)
            actual = run(packed, probe)
            poisoned = _Poisoned(padded, reads(probe, pools), sizes)
            run(poisoned, probe)
            if finding := poisoned.finding or packed.finding:
                raise Unpackable(finding)
            _compare_outputs(actual, expected, packed.kept, probe)
    except Unpackable as refusal:
        return Verdict({}, refusal=str(refusal))
    except Exception as error:  # the real call will raise it again if it is the user's
        return Verdict({}, refusal=f"a trial on a small batch raised {_summary(error)}")
    plans = {i: padded.plans_found[s] for i, s in enumerate(stacks) if s in padded.plans_found}
    return Verdict(plans, pools)


class _Padded(Call):
    def __init__(self, stacks: list[Stack]) -> None:
        super().__init__(dict.fromkeys(stacks, StackPlan({}, None, False)), Reads(), True)
        self.plans_found: dict[nn.Module, StackPlan] = {}
        self.outputs: list[Any] = []
        self.finding: str | None = "it has no list of whole layers"
        self.refused: dict[nn.Module, str] = {}
        self.passed_on: dict[int, Any] = {}

    def run(
        self, stack: nn.Module, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        arguments = dict(enumerate(args)) | kwargs
        hidden = args[0] if args else kwargs.get("hidden_states")
        if any(isinstance(value, Cache) for value in arguments.values()):
            self.finding = None  # it is filled as stock fills it, and that takes no warning
        elif not isinstance(hidden, Tensor) or not _has_tokens(hidden):
            self.finding = f"{type(layer).__name__} does not take [batch, length, ...] tokens"
        else:
            try:
                self._plan(stack, index, layer, arguments)
            except Unpackable as refusal:
                self.finding = self.refused[stack] = f"{type(layer).__name__} {refusal}"
        outputs = layer(*args, **kwargs)
        if not isinstance(outputs, Tensor):
            self.passed_on |= {id(value): value for value in outputs[1:]}
        self.outputs.append(_with_first(outputs, _first(outputs).clone()))
        return outputs

    def _plan(self, stack: nn.Module, index: int, layer: nn.Module, arguments: Any) -> None:
        if any(isinstance(module, _BatchNorm) for module in layer.modules()):
            raise Unpackable("normalises over the batch")
        self.passed_on |= {id(v): v for v in arguments.values() if isinstance(v, dict) and not v}
        own = [module for module in layer.modules() if isinstance(module, OwnAttention)]
        relative_bias = any(module.takes_relative_bias for module in own)
        plan = plan_layer(arguments, bool(own), relative_bias, set(self.passed_on))
        mask = arguments[plan.mask]
        additive = bool(own) or not (mask.dtype == torch.bool or hasattr(mask, "description"))
        additive |= any(isinstance(module, T5Attention) for module in layer.modules())
        found = StackPlan({}, is_causal(mask), additive, plan.packs_memory)
        self.plans_found.setdefault(stack, found).layers[index] = plan


class _Compared(Call):
    """It calls every layer even after a finding, as sharded weights need all ranks in step."""

    def __init__(self, padded: _Padded, reads: Reads, sizes: set[int]) -> None:
        plans = padded.plans | padded.plans_found
        super().__init__(plans, reads, keeps_states=True)
        self.expected, self.sizes = iter(padded.outputs), sizes
        self.kept: dict[int, Tensor] = {}  # by length
        self.finding: str | None = None

    def pack(self, kept: Tensor, keys: Tensor, even_if_full: bool) -> Tokens | None:
        return super().pack(self.kept.setdefault(kept.shape[1], kept), keys, even_if_full)

    def run(
        self, stack: nn.Module, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        expected, name = next(self.expected), type(layer).__name__
        try:
            outputs = self.attempt(stack, index, layer, args, kwargs)
        except Exception as error:
            self.finding = self.finding or f"on packed tokens {name} raised {_summary(error)}"
            return expected
        tokens, wanted = self.tokens.get(stack), _first(expected)
        if tokens is None or wanted.shape[:2] != tokens.layout[:2]:
            return _with_first(outputs, wanted.clone())
        if finding := self.judge(_first(outputs), wanted, tokens.layout.slots()[0]):
            self.finding = self.finding or f"{name} {finding}"
        return _with_first(outputs, tokens.layout.unpack(tokens.layout.pack(wanted)))

    def attempt(
        self, stack: nn.Module, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        return super().run(stack, index, layer, args, kwargs)

    def judge(self, actual: Tensor, expected: Tensor, kept: Tensor) -> str | None:
        actual, wanted = actual[kept].flatten(1).double(), expected[kept].flatten(1).double()
        errors = (actual - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
        tolerance = _tolerance(expected)
        # In half precision, rounding may send the odd token to another expert.
        error = errors.max() if tolerance < 1e-3 else errors.median()
        return None if error <= tolerance else "gives other results on packed tokens"


class _Poisoned(_Compared):
    watch: Watch | None = None

    def pack(self, kept: Tensor, keys: Tensor, even_if_full: bool) -> Tokens | None:
        """Keeps more of the spare row, until the watch can know the token axis by its size."""
        kept = kept.clone()
        for column in range(kept.shape[1]):
            count = int(kept.sum())
            prime = all(count % divisor for divisor in range(2, count))
            if prime and all(size % count for size in self.sizes):
                break
            kept[SPARE_ROW, column] = True
        tokens = Call.pack(self, kept, keys, even_if_full)
        # Attention runs padded, where no kernel's tile holds two examples.
        return tokens and Tokens(tokens.layout, plain=False)

    def attempt(
        self, stack: nn.Module, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if index not in self.plans[stack].layers:
            return layer(*args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if (tokens := self.tokens.get(stack)) is None:
                return layer(*args, **kwargs)
            hidden = (args[0] if args else kwargs["hidden_states"])[0]
            hidden[tokens.layout.slots()[1] // tokens.layout.length == SPARE_ROW] = torch.nan
            with Watch(len(hidden)) as self.watch:
                return layer(*args, **kwargs)

        return super().attempt(stack, index, watched, args, kwargs)  # type: ignore[arg-type]

    def judge(self, actual: Tensor, expected: Tensor, kept: Tensor) -> str | None:
        others = [row for row in range(ROWS) if row != SPARE_ROW]
        if actual[others].isnan().any():
            return "mixes tokens outside attention"
        return None if self.watch is None else self.watch.finding


def _compare_outputs(
    actual: Any, expected: Any, kept: dict[int, Tensor], probe: dict[str, Any]
) -> None:
    if all(name in probe for name in ENDS.values()) and "loss" in expected:
        if not _agree(span_loss(expected, probe), expected["loss"]):
            raise Unpackable("its loss over spans is not the usual one")
        actual["loss"] = expected["loss"]  # the real one will leave the padding out
    pairs = itertools.zip_longest(tree_leaves(actual), tree_leaves(expected))
    for ours, theirs in pairs:
        if isinstance(theirs, Tensor) and not (
            isinstance(ours, Tensor)
            and ours.shape == theirs.shape
            and (ours.isfinite() | ~theirs.isfinite()).all()
            and _agree(_at_kept(ours, kept), _at_kept(theirs, kept))
        ):
            raise Unpackable("its outputs depend on padded positions")


def _at_kept(output: Tensor, kept: dict[int, Tensor]) -> Tensor:
    if output.shape[:2] == (2, ROWS // 2):  # multiple choice
        output = output.flatten(0, 1)
    for axis in (1, 2):  # the second, in attention weights
        if output.ndim > axis and len(output) == ROWS and output.shape[axis] in LENGTHS.values():
            flags = kept.get(output.shape[axis])
            return output if flags is None else output.movedim(axis, 1)[flags.to(output.device)]
    for flags in kept.values():
        if output.shape[:1] == (flags.numel(),):
            return output[flags.flatten().to(output.device)]
    return output


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    finite = expected.isfinite()
    error, size = (actual - expected)[finite].float().norm(), expected[finite].float().norm()
    return bool(error <= _tolerance(expected) * size)


def _tolerance(result: Tensor) -> float:
    kind = result.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else result.dtype
    if dtype == torch.float32 and result.is_cuda:
        dtype = torch.float16  # products may be in TF32, which has as many bits
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def _has_tokens(hidden: Tensor) -> bool:
    return hidden.ndim > 2 and len(hidden) == ROWS and hidden.shape[1] in LENGTHS.values()


def _is_pooled(output: Any) -> bool:
    if not isinstance(output, Tensor) or output.ndim not in (1, 2) or len(output) > ROWS:
        return False
    return output.shape[-1] not in LENGTHS.values()


def _first(outputs: Any) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def _with_first(outputs: Any, first: Tensor) -> Any:
    return first if isinstance(outputs, Tensor) else type(outputs)((first, *outputs[1:]))


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


@contextmanager
def _undisturbed(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Evaluation mode without users' hooks. No attribute, buffer or generator keeps a trace."""
    with ExitStack() as undo:
        for module in dict.fromkeys(modules):
            attributes = vars(module)
            undo.callback(_put_back, attributes, dict(attributes))
            attributes["training"] = False
            attributes["_modules"] = dict(module._modules)
            attributes["_buffers"] = {
                name: buffer
                if buffer is None or buffer.numel() > _LARGEST_STATE
                else buffer.clone()
                for name, buffer in module._buffers.items()
            }
            for name in _HOOKS:
                attributes[name] = _needed(attributes[name])
        for name in (f"_global{name}" for name in _HOOKS):
            undo.callback(setattr, torch_module, name, hooks := getattr(torch_module, name))
            setattr(torch_module, name, _needed(hooks))
        # A weight that is cast here, with no gradient, would be reused by the real call.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        devices = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            _disable_current_modes(),
            unrecorded(),
            fixed_size.using(None),
        ):
            yield


def _needed(hooks: Any) -> Any:
    return type(hooks)(
        item for item in hooks.items() if source_of(item[1]).startswith(_NEEDED_HOOKS)
    )


def _put_back(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.update(saved)
    for name in attributes.keys() - saved.keys():
        del attributes[name]
