"""Autograd for an op's commonest eager calls, whose shapes were settled when they were checked.

An `Operator` works them out on every call, which for a small one costs more than the kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastformer.ops.checking import are_plain, watcher


def differentiable(
    forward: Callable[..., tuple[Any, ...]],
    backward: Callable[..., tuple[Any, ...]],
    general_backward: Callable[..., tuple[Any, ...]],
) -> Callable[..., Tensor]:
    """`forward` gives the output, and then what to save. The other two take the gradient and that.

    `backward` gets only contiguous tensors that kernels can read, with nothing watching.
    """
    return partial(_apply, (forward, backward, general_backward))


def untracked(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a call that needs no gradient. The tests step in here, to poison what it allocates."""
    return forward


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Any, *tensors: Any) -> Tensor:
        ctx.passes = passes
        out, *saved = passes[0](*tensors)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        tensors = grad, *ctx.saved_tensors
        is_usual = not (torch.is_grad_enabled() or watcher()) and are_plain(tensors, dense=True)
        return None, *ctx.passes[1 if is_usual else 2](*tensors)


# What `Function.apply` adds to this is for torch.func, which an eager call has ruled out.
_apply = super(torch.autograd.Function, _Kernel).apply
