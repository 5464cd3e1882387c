"""What the ops' trials share. A trial runs a plan on one small input, against the plain formula.

The formula runs in float64 on the CPU: autograd's thread for a card may be the very one that waits
for the trial. A dropout mask is read off the kernel's own result for a revealing input.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastformer.backends.dropout import keep_scale
from fastformer.backends.interface import Backend, Kind

_DROPOUT_P = 0.25


class Mismatch(Exception):
    pass


def exact(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64).requires_grad_()


def unfilled(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, math.nan)


class Trial:
    """Raises `Mismatch` for a wrong result. Torch's global generators are not touched."""

    rows, width = 21, 768  # for the row-wise kernels

    def __init__(self, backend: Backend, kind: Kind) -> None:
        self.backend, self.kind = backend, kind
        self.generator = torch.Generator().manual_seed(0)
        self.dropout_p = _DROPOUT_P if "dropout" in kind.features else 0.0
        self.seed = self.place(torch.tensor(0x0123_4567_89AB_CDEF)) if self.dropout_p else None
        # Wide enough for TF32, which the user may have allowed. A fault is far outside it.
        self.tolerance = 4 * max(torch.finfo(kind.dtype).eps, torch.finfo(torch.float16).eps)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kind.device)

    def noise(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return self.place(values.to(self.kind.dtype))

    def compare(self, name: str, actual: Tensor, expected: Tensor) -> None:
        expected = expected.detach()
        error = float((actual.to("cpu", torch.float64) - expected).abs().max())
        bound = self.tolerance * max(1.0, float(expected.abs().max()))
        if not error <= bound:
            raise Mismatch(f"{name} is off by {error:.3g}, where {bound:.3g} is allowed")

    def compare_gradients(
        self, out: Tensor, grad_out: Tensor, leaves: Sequence[Tensor | None], **grads: Tensor | None
    ) -> None:
        out.backward(grad_out.to(out))
        for (name, grad), leaf in zip(grads.items(), leaves, strict=True):
            if grad is not None and leaf is not None and leaf.grad is not None:
                self.compare(f"the gradient of {name}", grad, leaf.grad)

    def dropout_factors(self, revealed: Tensor, visible: Tensor | None = None) -> Tensor:
        """`revealed` is zero where an element was dropped, and else not zero if it is `visible`."""
        kept = (revealed.cpu() != 0).double()
        dropped = 1 - float((kept if visible is None else kept[visible]).mean())
        if abs(dropped - self.dropout_p) > 0.03:
            raise Mismatch(f"dropout of {self.dropout_p} dropped a share of {dropped:.3g}")
        return kept * keep_scale(self.dropout_p)
