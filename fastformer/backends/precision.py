"""The dtype in which a card trains fastest."""

from collections.abc import Callable

import torch

from fastformer.backends import choice, torch_cuda, verdicts

_TOKENS, _WIDTH, _HIDDEN = 2048, 768, 3072  # a projection of BERT-base
# The products are about three quarters of a step, and fp16 adds casts and a loss scale.
_MARGIN = 0.2


def fastest(device: torch.device) -> tuple[torch.dtype, str]:
    """With the reason."""
    architecture = torch_cuda.architecture(device)
    if architecture >= 80:
        return torch.bfloat16, "the card has tensor cores for bf16"

    def prepare() -> verdicts.Contenders:
        return {"fp32": _projection(device, torch.float32), "fp16": _projection(device, torch.half)}

    subject = f"a projection's three products, {_TOKENS}x{_WIDTH}x{_HIDDEN}"
    if verdict := verdicts.race(subject, device, prepare, _MARGIN):
        return torch.float16 if verdict.winner == "fp16" else torch.float32, str(verdict)
    if architecture >= 70:
        return torch.float16, "the card has tensor cores for fp16"
    return torch.float32, "fp16 has not been timed on this card"


def _projection(device: torch.device, dtype: torch.dtype) -> Callable[[], None]:
    """As a layer runs it, on whichever product the back end finds faster."""
    shapes = (_TOKENS, _WIDTH), (_HIDDEN, _WIDTH), (_TOKENS, _HIDDEN)
    x, weight, grad = (torch.randn(shape, dtype=dtype, device=device) / 8 for shape in shapes)
    out, grad_x, grad_weight = torch.empty_like(grad), torch.empty_like(x), weight.float().clone()
    matmul = choice.kernels("cuda").matmul

    def run() -> None:
        matmul(x, weight.t(), out)
        matmul(grad, weight, grad_x)
        matmul(grad.t(), x, grad_weight)

    return run
