"""`F.linear` for the package's own layers, where a back end has a matrix product of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends import choice
from fastformer.backends.interface import KERNEL_DTYPES
from fastformer.ops.arguments import as_dtype, as_rows, autocast, autocast_dtype
from fastformer.ops.checking import has_plain_type
from fastformer.ops.operator import Operator, Outputs

# A P100 needs about 30 µs for these, so fewer cannot win back what the op costs the host.
_FEWEST_TERMS_ON_A_CARD = 2**27


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    named, dtype = choice.named_backend(), autocast_dtype(x.device)
    backend = _backend_for(named, x.device, dtype or x.dtype)
    if backend == "cuda" and named == "auto" and not _repays_its_call(x, weight):
        backend = None
    if backend:
        x, bias = autocast(x, dtype), autocast(bias, dtype)
        uncast = x.dtype == dtype and needs_no_cast(weight, dtype)
        if not uncast:
            weight = autocast(weight, dtype)
        if (uncast or weight.dtype == x.dtype) and _fits_kernel(x, weight, bias):
            return FORWARD(x, weight, bias, x.dtype, backend)[0]
    return F.linear(x, weight, bias)  # which also words the errors


def _backend_for(named: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if named not in ("auto", "cpu", "cuda") or choice.stands_aside(named):
        return None
    if device.type == "cpu" and named != "cuda":
        return "cpu"
    cuda: Any = choice.kernels("cuda")
    return "cuda" if named != "cpu" and cuda.has_own_product(device, dtype) else None


_backend_for._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _repays_its_call(x: Tensor, weight: Tensor) -> bool:
    return weight.dim() == 2 and x.numel() * weight.shape[0] >= _FEWEST_TERMS_ON_A_CARD


def needs_no_cast(weight: Tensor, autocast_to: torch.dtype | None) -> bool:
    """Whether the product rounds this weight itself, which spares copying it and its gradient."""
    if not (autocast_to == torch.bfloat16 and weight.dtype == torch.float32):
        return False
    is_readable = _is_ordinary(weight) and weight.is_cpu
    return is_readable and choice.cpu_rounds_weights(choice.named_backend())


def _fits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if x.dtype not in KERNEL_DTYPES or not _is_ordinary(x) or weight.dim() != 2:
        return False
    if bias is not None and not (
        _is_ordinary(bias)
        and (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], x.dtype, x.device)
    ):
        return False
    return x.shape[-1:] == weight.shape[1:] and _is_ordinary(weight) and weight.device == x.device


def _is_ordinary(tensor: Tensor) -> bool:
    """Subclasses are left to torch: a quantised or sharded weight has its own `F.linear`."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return has_plain_type(tensor) and is_dense


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, _: str
) -> Outputs:
    return (x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype), None)


def _fill(
    outputs: Outputs, x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, backend: str
) -> None:
    choice.kernels(backend).matmul(as_rows(x), weight.T, as_rows(outputs[0]), bias)


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
    x, weight, *_, ctx.backend = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    x_needs_grad, learns, bias_needs_grad = ctx.needs_input_grad[:3]
    grad_out = as_dtype(grad_out, ctx.dtype)
    rows = as_rows(grad_out)
    backend = ctx.backend
    return (
        FORWARD(grad_out, weight.T, None, ctx.dtype, backend)[0] if x_needs_grad else None,
        FORWARD(rows.T, as_rows(x).T, None, weight.dtype, backend)[0] if learns else None,
        rows.sum(0) if bias_needs_grad else None,
    )


# The second output is always None: the dispatcher does not return a single result as a tuple.
FORWARD = Operator(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, str backend) -> (Tensor, Tensor?)",
    None,
    _allocate,
    _fill,
    _save,
    _backward,
)
