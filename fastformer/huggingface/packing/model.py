"""A model's `forward`, which decides whether this call is packed and tells the stacks within it."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Cache

from fastformer.blocks.examples import descendants, per_example_tool
from fastformer.blocks.hook_watch import HookWatch
from fastformer.blocks.layout import Layout
from fastformer.huggingface.flattening import flattened_by, has_values
from fastformer.huggingface.internals import IMPLEMENTATION_ATTRIBUTE
from fastformer.huggingface.masks import LazyMask, demands, padding_of
from fastformer.huggingface.packing.arguments import Unpackable
from fastformer.huggingface.packing.encoder import READS, Encoder
from fastformer.huggingface.packing.kept import IGNORED, Reads
from fastformer.huggingface.packing.probe import kinds_of, make_probe
from fastformer.huggingface.packing.proof import Verdict, prove
from fastformer.huggingface.packing.spans import exclude_padding
from fastformer.huggingface.packing.stack import Call, Stack, active, autograd_state
from fastformer.ops import fixed_size
from fastformer.ops.exporting import is_exporting

STATE = "_fastformer_packing"
Inputs = dict[str, Any]


class Verdicts:
    """What has been proven and said about one model. Replicas share it; a copy starts afresh."""

    def __init__(self) -> None:
        self.by_call: dict[Any, Verdict] = {}
        self.hooks = HookWatch()
        self.said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Verdicts, ()


class PackingModel(nn.Module):
    """Goes in front of every `PreTrainedModel` that holds a `Stack`."""

    _fastformer_packing: Verdicts | None = None
    _parameter_names: tuple[str, ...] = ()
    _takes_any_keyword = False

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The Trainer and peft read the stock signature, so each combined class gets its own."""
        super().__init_subclass__(**kwargs)
        if PackingModel not in cls.__bases__:
            return
        stock = cls.forward
        parameters = list(inspect.signature(stock).parameters.values())[1:]
        names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        cls._parameter_names = names
        cls._takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)

        @functools.wraps(stock)
        def forward(self: PackingModel, *args: Any, **kwargs: Any) -> Any:
            if self._fastformer_packing is None or len(args) > len(names) or is_exporting():
                return stock(self, *args, **kwargs)
            # Equal lengths, because the compiler of torch 2.8 takes strict=False for True.
            inputs = dict(zip(names[: len(args)], args, strict=True))
            if len(inputs | kwargs) < len(inputs) + len(kwargs):  # for stock to complain of
                return stock(self, *args, **kwargs)
            if torch.compiler.is_compiling():
                return _in_a_graph(self, stock, inputs | kwargs)
            if active.call is None:
                return _outermost(self, stock, inputs | kwargs)
            return _within(active.call, self, stock, inputs | kwargs)

        cls.forward = forward


def _outermost(model: PackingModel, stock: Callable[..., Any], inputs: Inputs) -> Any:
    tokens = inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if tokens is None else tokens
    if not isinstance(tokens, Tensor) and inputs.get("labels") is None:
        return stock(model, **inputs)  # a text model within may decide for itself
    call, examples, given = Call({}, Reads(), False), None, inputs
    if isinstance(tokens, Tensor) and tokens.ndim > 1 and tokens.numel():
        if len(tokens) == 1 and inputs.get("attention_mask") is None:
            has_decoder = model.config.is_encoder_decoder
            examples = None if has_decoder else flattened_by(inputs, tokens.shape[1], True)
        try:
            if examples is None and _may_hold_padding(model, inputs):
                call, inputs = _prepare(model, stock, inputs, tokens)
        except Unpackable as refusal:
            _say_once(model, str(refusal))
    if not call.plans:
        return _run(call, model, stock, inputs, examples)
    if not call.new_hooks:
        return _run_packed(call, model, stock, inputs)
    assert model._fastformer_packing is not None
    with model._fastformer_packing.hooks.judging(call.new_hooks) as stopped:
        outputs = _run_packed(call, model, stock, inputs)
    return _outermost(model, stock, given) if stopped else outputs


def _run_packed(call: Call, model: PackingModel, stock: Callable[..., Any], inputs: Inputs) -> Any:
    spans = "start_positions" in model._parameter_names
    outputs = _run(call, model, stock, inputs | {"return_dict": True} if spans else inputs, None)
    if call.remark:
        _say_once(model, call.remark)
    return _span_outputs(model, outputs, inputs, call.real_at_head) if spans else outputs


def _in_a_graph(model: PackingModel, stock: Callable[..., Any], inputs: Inputs) -> Any:
    mask = inputs.get("attention_mask")
    if READS in inputs or mask is None or inputs.get("use_cache"):
        return stock(model, **inputs)
    if not any(isinstance(child, Encoder) for child in model.base_model.children()):
        _warn_of_graph(type(model))
        return stock(model, **inputs)
    if not stock.__module__.startswith("transformers.") or mask.ndim > 3:
        return stock(model, **inputs)
    reads = {READS: _reads(model, inputs, False, False, False)}
    if "start_positions" not in model._parameter_names:
        return stock(model, **inputs, **reads)
    outputs = stock(model, **inputs | reads | {"return_dict": True})
    return _span_outputs(model, outputs, inputs, mask != 0)


@torch.compiler.assume_constant_result
def _warn_of_graph(model_class: type) -> None:
    warnings.warn(
        f"skip_padding has no effect on {model_class.__name__} while it is compiled as a whole; "
        "compile each of its layers instead",
        stacklevel=1,
    )


def _span_outputs(model: PackingModel, outputs: Any, inputs: Inputs, real: Tensor | None) -> Any:
    exclude_padding(outputs, inputs, real)
    as_dict = inputs.get("return_dict")
    return outputs if (model.config.return_dict if as_dict is None else as_dict) else outputs[:]


def _may_hold_padding(model: PackingModel, inputs: Inputs) -> bool:
    """A call that fills a cache on purpose counts as holding none, and is not warned about."""
    for value in inputs.values():
        if isinstance(value, Cache):
            if model.training:
                raise Unpackable("a cache adds extra keys, as in prefix tuning")
            return False
    if inputs.get("use_cache") or inputs.get("cu_seq_lens_q") is not None:
        return False
    labels = inputs.get("labels")
    return (
        inputs.get("attention_mask") is not None
        or inputs.get("decoder_attention_mask") is not None
        or (model.training and isinstance(labels, Tensor) and labels.ndim > 1)
    )


def _prepare(
    model: PackingModel, stock: Callable[..., Any], inputs: Inputs, tokens: Tensor
) -> tuple[Call, Inputs]:
    if not has_values(tokens):
        raise Unpackable("the number of tokens cannot be read under vmap")
    is_captured = fixed_size.is_capturing(tokens)
    if is_captured and not fixed_size.active.sizes:
        raise Unpackable("in a CUDA graph it needs fastformer.token_limit")
    state = model._fastformer_packing
    assert state is not None
    modules = descendants(model)
    stacks = [module for module in modules if isinstance(module, Stack)]
    within = [module for stack in stacks for module in descendants(stack)]
    new_hooks, hook = state.hooks.survey(within)
    if tool := per_example_tool(within) or hook:
        raise Unpackable(tool)
    settings = vars(model.config)
    if settings.get("text_config") is not None:
        settings = settings | vars(settings["text_config"])
    takes_use_cache = "use_cache" in model._parameter_names or (
        model._takes_any_keyword and settings.get("use_cache")
    )
    training = model.training
    if training and takes_use_cache:
        inputs = inputs | {"use_cache": False}

    has_decoder = model.config.is_encoder_decoder
    kinds = kinds_of(inputs, has_decoder)
    switches = tuple([item for item in settings.items() if type(item[1]) is bool])
    choices = training, settings.get(IMPLEMENTATION_ATTRIBUTE), str(settings.get("pad_token_id"))
    key = hash(tuple(map(type, modules))), tuple(kinds.items()), switches, choices
    verdicts = state.by_call
    if key not in verdicts:
        if is_captured:
            raise Unpackable("it needs a warm-up call before a CUDA graph's capture")
        spans = {"return_dict": True} if "start_positions" in model._parameter_names else {}
        verdicts[key] = prove(
            model,
            lambda: make_probe(inputs, kinds, model.config.get_text_config()) | spans,
            lambda call, probe: _run(call, model, stock, probe, None),
            lambda probe, pools: _reads(model, probe, training, has_decoder, pools),
        )
    verdict = verdicts[key]
    if verdict.refusal or (training and not verdict.plans):
        raise Unpackable(verdict.refusal or "it fills a cache")
    plans = {stacks[place]: plan for place, plan in verdict.plans.items()}
    reads = _reads(model, inputs, training, has_decoder, verdict.pools)
    keeps_states = inputs.get("output_hidden_states") or settings.get("output_hidden_states")
    call = Call(plans, reads, bool(keeps_states))
    call.new_hooks = new_hooks
    return call, inputs


def _reads(model: Any, inputs: Inputs, training: bool, has_decoder: bool, pools: bool) -> Reads:
    labelled = last = None
    for name, labels in inputs.items():
        if name.endswith("labels") and isinstance(labels, Tensor) and labels.ndim > 1:
            flags = labels != IGNORED
            ids = inputs.get("input_ids")
            if ids is not None and ids.shape == flags.shape:  # multiple choice has three axes
                flags = flags.flatten(0, -2)
            elif flags.ndim > 2:
                flags = flags.flatten(2).any(2)
            if labelled is None or labelled.shape == flags.shape:
                labelled = flags if labelled is None else labelled | flags
    if pools and not has_decoder:
        ids, pad = inputs.get("input_ids"), vars(model.config).get("pad_token_id")
        knows_padding = ids is not None and isinstance(pad, int)
        if knows_padding:
            last = inputs["input_ids"][..., -1].flatten() != pad
        else:
            last = torch.ones((), dtype=torch.bool, device=model.device)
    return Reads(labelled, training and not pools, last, has_decoder)


def _run(
    call: Call, model: PackingModel, stock: Callable[..., Any], inputs: Inputs, rows: Layout | None
) -> Any:
    active.call, demands.explicit, demands.flattened = call, bool(call.plans), rows
    try:
        return _within(call, model, stock, inputs)
    finally:
        active.call, demands.explicit, demands.flattened = None, False, None
        demands.met_eager = False


def _within(call: Call, model: PackingModel, stock: Callable[..., Any], inputs: Inputs) -> Any:
    """Each model's mask tells the padding of the stacks that it holds itself."""
    if not call.plans:
        return stock(model, **inputs)
    outer = call.real, call.tokens, call.autograd
    mask = inputs.get("attention_mask")
    if not isinstance(mask, (dict, LazyMask)):  # those were made from the outer model's mask
        call.real = _real_tokens(mask)
    call.tokens, call.autograd = {}, autograd_state()
    try:
        return stock(model, **inputs)
    finally:
        call.real, call.tokens, call.autograd = outer


def _real_tokens(mask: Any) -> Tensor | None:
    if not isinstance(mask, Tensor):
        return None
    if mask.ndim == 4:
        found = padding_of(mask)
        return mask.new_ones((0, 1), dtype=torch.bool) if found is None else found[0]
    return (mask != 0).flatten(0, -2) if mask.ndim > 1 else None


def _say_once(model: PackingModel, reason: str) -> None:
    assert model._fastformer_packing is not None
    if reason not in model._fastformer_packing.said:
        model._fastformer_packing.said.add(reason)
        name = type(model).__name__
        warnings.warn(f"skip_padding has no effect on {name}: {reason}", stacklevel=4)
