"""A projection and its cross-entropy loss, without ever holding all the logits."""

from __future__ import annotations  # torch 2.8 cannot trace those of inner functions

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice, rivals
from fastformer.backends.interface import Job
from fastformer.backends.reference.cross_entropy import OP, Request, formula
from fastformer.ops import arguments, subclasses
from fastformer.ops.arguments import as_dtype, as_rows, autocast
from fastformer.ops.checking import checked
from fastformer.ops.chunked_loss import ProjectedLoss
from fastformer.ops.errors import BadType, BadValue
from fastformer.ops.operator import Operator, Outputs, mark_constant

_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    options: Any = None,
) -> Tensor:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), in chunks of rows.

    `input` is [..., D], `linear_weight` [C, D] and `target` int64 [...]. `weight` weighs the
    classes. Rows whose target is `ignore_index` (−100 by default) are never projected. Probability
    targets and a weight of shape [C, d1, ..., D] run on the reference. `softcap` turns each logit
    z into softcap·tanh(z / softcap). `options` tune torch's function of this name, and are ignored.
    """
    if options is not None and type(options).__name__ != "LinearCrossEntropyOptions":
        kind = type(options).__name__
        raise TypeError(f"options must be None or torch's LinearCrossEntropyOptions, not {kind}")
    tensors = input, linear_weight, linear_bias, target, weight
    return checked(_check, tensors, (reduction, ignore_index, label_smoothing, softcap))(*tensors)


def _check(
    eager: bool,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    softcap: float | None,
) -> Callable[..., Tensor]:
    required = {"input": input, "linear_weight": linear_weight, "target": target}
    arguments.check_tensors(required, {"linear_bias": linear_bias, "weight": weight})
    projection = {"linear_weight": linear_weight, "linear_bias": linear_bias}
    dtype = arguments.product_dtype("input", input, **projection)
    _check_projection(input, linear_weight, linear_bias, weight)
    _check_target(target, input, linear_weight, ignore_index)
    if reduction not in _REDUCTIONS:
        raise BadValue(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    label_smoothing = arguments.probability("label_smoothing", label_smoothing)
    ignored = -100 if ignore_index is None else arguments.integer("ignore_index", ignore_index)
    cap = arguments.soft_cap(softcap)

    uncovered = None
    if target.is_floating_point():
        uncovered = "no kernel takes probability targets"
    elif linear_weight.dim() > 2:
        uncovered = "no kernel takes a linear_weight with more than two axes"
    subclass = subclasses.why_no_kernel(input, linear_weight, linear_bias, target, weight)
    request = Request(input.device, dtype, linear_weight.shape[0], ignored, label_smoothing)
    chosen = choice.select(request.kind(), uncovered or subclass)
    half, batch = arguments.autocast_dtype(input.device), input.shape[:-1]
    differentiable = input, linear_weight, linear_bias
    # A reduced loss gets a scalar gradient, so the rest can be formed while the logits exist.
    early = reduction != "none" and torch.is_grad_enabled()
    wanted = [early and t is not None and t.requires_grad for t in differentiable]
    forward: Any = None
    plan: Any = None
    if chosen.is_kernel():
        forward, plan = FORWARD.bind(eager, chosen.backend, request, differentiable)

    def run(
        input: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None
    ) -> Tensor:
        if half is not None:
            input, matrix, bias = (
                autocast(input, half),
                autocast(matrix, half),
                autocast(bias, half),
            )
        if len(batch) != 1:
            input = as_rows(input)
            target = target.reshape((input.shape[0], *target.shape[len(batch) :]))
        tensors = input, matrix, bias, target if uncovered else target.long(), weight
        if forward is None:
            choice.trace_fallback(OP, chosen)
            loss = formula(*tensors, reduction, ignored, label_smoothing, cap)
        else:
            loss = forward(*tensors, ignored, label_smoothing, cap, plan, reduction, wanted)[0]
        if reduction == "none":
            loss = loss.reshape((*batch, *loss.shape[1:]))
        return as_dtype(loss, dtype) if half is None else loss

    # On a card, torch would fault on a target that is out of range.
    is_plain = eager and input.is_cpu and half is None and weight is None and not cap
    if not (is_plain and forward and len(batch) == 1 and target.dtype == torch.int64 and batch[0]):
        return run
    classes = linear_weight.shape[0]

    def torchs(input: Tensor, matrix: Tensor, bias: Any, target: Tensor, weight: None) -> Tensor:
        logits = F.linear(input, matrix, bias)
        return F.cross_entropy(logits, target, reduction=reduction, label_smoothing=label_smoothing)

    job = Job(request.kind(), (*input.shape, classes), rivals.trains(*differentiable))
    faster = rivals.faster(job, chosen, run, torchs, ())

    def run_faster(input: Tensor, matrix: Tensor, bias: Any, target: Tensor, _: None) -> Tensor:
        """Only ours leaves out the rows of ignored targets, which may hold NaN."""
        targets = target.tolist()
        are_all_counted = ignored not in targets and 0 <= min(targets) <= max(targets) < classes
        return (faster if are_all_counted else run)(input, matrix, bias, target, None)

    return run if faster is run else run_faster


def _check_projection(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, weight: Tensor | None
) -> None:
    arguments.check_floating(weight=weight)
    if input.dim() == 0:
        raise BadValue("input must be [..., width], not a scalar")
    shape = linear_weight.shape
    if len(shape) < 2 or shape[-1] != input.shape[-1] or shape[0] == 0:
        raise BadValue(f"linear_weight must be [classes, {input.shape[-1]}], not {list(shape)}")
    arguments.check_shape("linear_bias", linear_bias, shape[:-1], "one per row of linear_weight")
    arguments.check_shape("weight", weight, shape[:1], "one per class")
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise BadValue("weight, the class weights, cannot have a gradient; detach it")


def _check_target(
    target: Tensor, input: Tensor, linear_weight: Tensor, ignore_index: int | None
) -> None:
    batch = input.shape[:-1]
    if target.is_floating_point():
        shape = (*batch, *linear_weight.shape[:-1])
        arguments.check_shape("target", target, shape, "as it holds class probabilities")
        if ignore_index is not None:
            raise BadValue("ignore_index cannot be used when target holds probabilities")
    elif target.dtype in (torch.int64, torch.uint8):
        shape = (*batch, *linear_weight.shape[1:-1])
        arguments.check_shape("target", target, shape, "a class for each row of input")
    else:
        raise BadType(f"target must hold int64 classes or probabilities, not {target.dtype}")


def _request(input: Tensor, linear_weight: Tensor, *args: Any) -> Request:
    return Request(input.device, input.dtype, linear_weight.shape[0], *args[3:5])


def _empty_gradients(input: Tensor, linear_weight: Tensor, wanted: list[bool]) -> Outputs:
    """In fp32: they are sums over chunks, and a loss scale may yet be applied to them."""
    shapes = (input.shape, linear_weight.shape, linear_weight.shape[:1])
    return tuple(
        input.new_empty(*shape, dtype=torch.float32) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )


def _allocate(input: Tensor, linear_weight: Tensor, *args: Any) -> Outputs:
    """The loss, the reduction's factor, the count of rows, and the gradients of the summed loss.

    Unreduced losses project their rows again in the backward pass. The count stays on the host for
    it, so that it need not synchronise too.
    """
    reduction, wanted = args[-2:]
    per_row = reduction == "none"
    loss = input.new_empty(input.shape[:1] if per_row else (), dtype=torch.float32)
    count = torch.empty((), dtype=torch.float64, device="cpu") if per_row else None
    return loss, loss.new_empty(()), count, *_empty_gradients(input, linear_weight, wanted)


def _fill(outputs: Outputs, *args: Any) -> None:
    loss, factor, kept_count, *grads = outputs
    job, reduction = ProjectedLoss(*args[:-2]), args[-2]
    choice.trace_kernel(OP, job.plan.backend.name)
    count = job.count_rows()
    losses = job.run(count, None, *grads)
    if reduction == "none":
        loss.copy_(losses)
        kept_count.fill_(losses.numel() if count is None else count)
    else:
        torch.sum(losses, 0, out=loss)
    if reduction != "mean":
        factor.fill_(1)
    elif count and job.class_weight is None:
        loss.mul_(factor.fill_(1 / count))
    else:
        total_weight = job.total_weight()
        loss.div_(total_weight)
        # With every target ignored, the loss is NaN and its gradients are zero, as in torch.
        factor.copy_(total_weight.reciprocal().where(total_weight != 0, 0))


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    mark_constant(ctx, *outputs[1:])
    ctx.save_for_backward(*inputs[:5], *outputs[1:])
    ctx.options = inputs[5:-2]


def _backward(ctx: Any, grad_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    tensors, (factor, count), grads = saved[:5], saved[5:7], saved[7:]
    input, needed = tensors[0], list(ctx.needs_input_grad[:3])
    scale = grad_loss * factor
    missing = any(is_needed and g is None for is_needed, g in zip(needed, grads, strict=True))
    # Stored gradients are constants to autograd: a second derivative through them would be wrong.
    if missing or torch.is_grad_enabled():
        grads = BACKWARD(*tensors, *ctx.options, count, scale.expand(input.shape[0]), needed)
    else:
        grads = [None if grad is None else grad * scale for grad in grads]
    return tuple(as_dtype(grad, input.dtype) for grad in grads)


def _allocate_gradients(input: Tensor, linear_weight: Tensor, *args: Any) -> Outputs:
    return _empty_gradients(input, linear_weight, args[-1])


def _fill_gradients(grads: Outputs, *args: Any) -> None:
    job, count, grad_losses = ProjectedLoss(*args[:-3]), args[-3], args[-2]
    job.run(job.count_rows() if count is None else int(count), grad_losses, *grads)


_JOB_SCHEMA = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? class_weight, "
    "int ignore_index, float label_smoothing, float softcap, str backend"
)
FORWARD = Operator(
    OP,
    f"({_JOB_SCHEMA}, str reduction, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _request,
    _allocate,
    _fill,
    _save,
    _backward,
)
BACKWARD = Operator(
    "linear_cross_entropy_backward",
    f"({_JOB_SCHEMA}, Tensor? count, Tensor grad_losses, bool[] wanted)"
    " -> (Tensor?, Tensor?, Tensor?)",
    _request,
    _allocate_gradients,
    _fill_gradients,
)
