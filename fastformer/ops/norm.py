"""The checks and the autograd that LayerNorm and RMSNorm share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastformer.backends import choice, rivals
from fastformer.backends.interface import KERNEL_DTYPES, Job
from fastformer.backends.tuples import replaced
from fastformer.ops import arguments, direct, subclasses
from fastformer.ops.operator import Operator, Outputs

# Those of torch's norms that CUDA's autocast runs in fp32, by whether they are centred.
_ARE_WIDENED = {
    centred: torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")
    for centred, name in ((True, "layer_norm"), (False, "rms_norm"))
}


def autocast_widens(x: Tensor, centred: bool) -> bool:
    """Whether torch's own norm would give fp32 for this half-precision tensor. On a CPU, never."""
    is_half = x.dtype in (torch.float16, torch.bfloat16)
    return is_half and x.is_cuda and _ARE_WIDENED[centred] and torch.is_autocast_enabled("cuda")


class Norm:
    """One norm's two operators.

    `options` names floats, of which dropout_p and eps are the first. They are fields of `request`,
    and `formula` takes them after x, the residual, the weight and the bias. `torchs` takes the
    sum, the shape of a row, the weight, the bias and eps.
    """

    def __init__(
        self,
        op: str,
        request: Callable[..., Any],
        formula: Callable[..., tuple[Tensor, Tensor]],
        options: tuple[str, ...],
        torchs: Callable[..., Tensor],
    ) -> None:
        self._torchs = torchs
        self._op, self._make_request, self._formula, self._options = op, request, formula, options
        floats = ", ".join(f"float {name}" for name in options)
        self._forward = Operator(
            op,
            "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed, "
            f"{floats}, bool return_sum, str backend) -> (Tensor, Tensor?, Tensor)",
            lambda *args: self._request(args[0], args[5:-2]),
            _allocate,
            self._fill,
            _save,
            self._differentiate,
        )
        self._backward = Operator(
            f"{op}_backward",
            "(Tensor x, Tensor? residual, Tensor? weight, Tensor? seed, Tensor stats, "
            f"Tensor grad_out, Tensor? grad_total, {floats}, bool summed, str backend, "
            "ScalarType? x_dtype, ScalarType? residual_dtype, ScalarType? weight_dtype, "
            "ScalarType? bias_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
            lambda *args: self._request(args[0], args[7:-6]),
            _allocate_gradients,
            _fill_gradients,
        )

    def check(
        self,
        eager: bool,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        return_sum: bool,
        dropout_p: float,
        eps: float,
        *more: float,
    ) -> Callable[..., Any]:
        optional = {"residual": residual, "weight": weight, "bias": bias}
        arguments.check_tensors({"x": x}, optional)
        arguments.check_floating(x=x, **optional)
        if x.dim() == 0:
            raise ValueError("x must be [..., width], not a scalar")
        arguments.check_shape("residual", residual, x.shape, "as x")
        arguments.check_shape("weight", weight, x.shape[-1:], "the width of x")
        arguments.check_shape("bias", bias, x.shape[-1:], "the width of x")
        dropout_p = arguments.probability("dropout_p", dropout_p)
        eps = arguments.finite_number("eps", eps)
        if eps < 0:
            raise ValueError(f"eps must not be negative, and is {eps}")

        others = [
            t.dtype for t in optional.values() if t is not None and t.dtype not in KERNEL_DTYPES
        ]
        options = dropout_p, eps, *more
        request = self._request(x, options)
        kind = replaced(request, dtype=others[0] if others else x.dtype).kind()
        chosen = choice.select(kind, subclasses.why_no_kernel(x, residual, weight, bias))
        if not chosen.is_kernel():

            def fall_back(*tensors: Any) -> Any:
                choice.trace_fallback(self._op, chosen)
                results = self._formula(*tensors, *options)
                return results if return_sum else results[0]

            return fall_back

        forward, plan = self._forward.bind(
            eager, chosen.backend, request, (x, residual, weight, bias)
        )
        given = [t for t in (x, residual, weight, bias) if t is not None]
        is_usual = eager and all(t.is_contiguous() and t.dtype == x.dtype for t in given)

        def run(*tensors: Any) -> Any:
            seed = arguments.draw_seed(dropout_p, request.device)
            results = forward(*tensors, seed, *options, return_sum, plan)
            return results[:2] if return_sum else results[0]

        if not (is_usual and x.numel()):
            return run
        ours: Callable[..., Any] = run
        if rivals.trains(x) and not return_sum:
            ours = self._direct(plan, options, x, residual, weight, bias)
        is_cast = x.dtype != torch.float32 and arguments.autocast_dtype(x.device) is not None
        # The sum that we return is a tensor of its own, and only we take an offset.
        if dropout_p or is_cast or any(more) or (return_sum and residual is None):
            return ours
        norm, row = self._torchs, x.shape[-1:]

        def torchs(x: Tensor, residual: Any, weight: Any, bias: Any) -> Any:
            total = x if residual is None else x + residual
            out = norm(total, row, weight, bias, eps)
            return (out, total) if return_sum else out

        job = Job(kind, (x.numel() // row[0], row[0]), rivals.trains(*given))
        return rivals.faster(job, chosen, ours, torchs, (x, residual, weight, bias))

    def _direct(
        self, plan: Any, options: tuple[float, ...], x: Tensor, *others: Tensor | None
    ) -> Callable[..., Tensor]:
        op, name, rate, device = self._op, plan.backend.name, options[0], x.device
        rows, width, dtype = x.numel() // x.shape[-1], x.shape[-1], x.dtype
        adds, scales, shifts = (t is not None and t.requires_grad for t in others)
        is_apart = adds and rate > 0  # or x and the residual share a gradient

        def forward(x: Tensor, residual: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
            choice.trace_kernel(op, name)
            seed = arguments.draw_seed(rate, device) if rate else None
            out, stats = torch.empty_like(x), x.new_empty(rows, 2, dtype=torch.float32)
            plan.forward(x, residual, weight, bias, seed, out, None, stats, None)
            return out, x, residual, weight, seed, stats

        def backward(grad: Tensor, *saved: Any) -> tuple[Any, ...]:
            dx = torch.empty_like(grad)
            dr = torch.empty_like(grad) if is_apart else None
            dw = grad.new_empty(width) if scales else None
            db = grad.new_empty(width) if shifts else None
            plan.backward(*saved, False, grad, None, dx, dr, dw, db, None)
            return dx, dx if adds and not is_apart else dr, dw, db

        def general_backward(grad: Tensor, *saved: Any) -> tuple[Any, ...]:
            dtypes = [dtype if needed else None for needed in (True, adds, scales, shifts)]
            return self._backward(*saved, grad, None, *options, False, plan, *dtypes)

        return direct.differentiable(forward, backward, general_backward)

    def _request(self, x: Tensor, options: tuple[float, ...]) -> Any:
        named = dict(zip(self._options, options, strict=True))
        return self._make_request(x.device, x.dtype, x.shape[-1] or 1, **named)

    def _fill(self, outputs: Outputs, *args: Any) -> None:
        plan = args[-1]
        choice.trace_kernel(self._op, plan.backend.name)
        if args[0].numel():
            plan.forward(*arguments.contiguous(*args[:4]), args[4], *outputs, None)

    def _differentiate(
        self, ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        saved, options = ctx.saved_tensors, ctx.options
        if grad_out is None:
            grad_out = torch.zeros_like(saved[0])
        wanted = zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
        dtypes = [dtype if needed else None for dtype, needed in wanted]
        one_grad_for_both = not options[0] and dtypes[0] == dtypes[1]
        if one_grad_for_both:
            dtypes[1] = None
        grads = self._backward(*saved, grad_out, grad_total, *options, *dtypes)
        return (grads[0], grads[0], *grads[2:]) if one_grad_for_both else grads


def _allocate(x: Tensor, residual: Tensor | None, *args: Any) -> Outputs:
    return_sum, shape = args[-2], x.shape
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    out = x.new_empty(*shape, dtype=dtype)
    stats = x.new_empty(*shape[:-1], 2, dtype=torch.float32)
    return out, torch.empty_like(out) if return_sum else None, stats


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, residual, weight, bias, seed = inputs[:5]
    _, total, stats = outputs
    ctx.mark_non_differentiable(stats)
    ctx.options = inputs[5:]
    ctx.dtypes = [None if t is None else t.dtype for t in (x, residual, weight, bias)]
    # Adding the inputs again is cheaper than writing their sum, unless the caller asked for it.
    addends = (x, residual) if total is None else (total, None)
    ctx.save_for_backward(*addends, weight, seed, stats)


def _allocate_gradients(x: Tensor, *args: Any) -> Outputs:
    shapes = (x.shape, x.shape, x.shape[-1:], x.shape[-1:])
    pairs = zip(shapes, args[-4:], strict=True)
    return tuple([dtype and x.new_empty(*shape, dtype=dtype) for shape, dtype in pairs])


def _fill_gradients(grads: Outputs, *args: Any) -> None:
    if not args[0].numel():
        for grad in grads:
            if grad is not None:
                grad.zero_()
        return
    *inputs, grad_out, grad_total = arguments.contiguous(*args[:7])
    summed, plan = args[-6:-4]
    plan.backward(*inputs, summed, grad_out, grad_total, *grads, None)
