"""Holds one pass's loss and gradients to another's."""

import torch
from torch import Tensor, nn

from fastformer.backends import torch_cuda
from fastformer.step.passes import Passes, Result

_ON_CUDNN = (nn.modules.conv._ConvNd, nn.RNNBase)  # which takes TF32 by default


class Unfit(Exception):
    """Its text says why the model gets no graphs."""


class Overflow(Exception):
    """The expected result is not finite, and proves nothing."""


def checksums(tensors: list[Tensor]) -> str:
    """As text, in which NaN equals itself."""
    floats = [each.detach() for each in tensors if each.is_floating_point()]
    return repr(torch.stack([each.float() for each in torch._foreach_norm(floats)]).tolist())


def check_finite(result: Result) -> None:
    given = [result.loss, *(each for each in result.gradients if each is not None)]
    if any(each.layout != torch.strided for each in given):
        raise Unfit("it has sparse gradients")
    if not torch.stack([_norm(each) for each in given]).isfinite().all():
        raise Overflow


def compare(passes: Passes, actual: Result, expected: Result, cause: str) -> None:
    """Products of other sizes, and atomic sums, round differently. A fault is far beyond that."""
    pairs = list(zip(actual.gradients, expected.gradients, strict=True))
    if any((ours is None) != (theirs is None) for ours, theirs in pairs):
        raise Unfit(f"{cause} which parameters get a gradient")
    dtypes = {passes.dtype or torch.float32, *(each.dtype for each in passes.state.trained)}
    uses_cudnn = any(isinstance(module, _ON_CUDNN) for module in passes.state.modules)
    if passes.device.type == "cuda" and (torch_cuda.allows_tf32() or uses_cudnn):
        dtypes.add(torch.float16)  # whose precision TF32 has
    tolerance = max(1e-3, 16 * max(torch.finfo(dtype).eps for dtype in dtypes))

    loss, wanted = float(actual.loss), float(expected.loss)
    if not abs(loss - wanted) <= tolerance * max(abs(wanted), 0.1):
        raise Unfit(f"{cause} the loss, from {wanted:.6g} to {loss:.6g}")
    norms = [(_norm(a - b), _norm(b)) for a, b in pairs if a is not None and b is not None]
    errors, sizes = torch.stack([torch.stack(pair) for pair in norms]).cpu().double().unbind(1)
    # Some gradients, such as that of the keys' bias, are nothing but rounding.
    scales = sizes + sizes.square().mean().sqrt()
    if not (errors <= tolerance * scales).all():
        raise Unfit(f"{cause} a gradient, by {float((errors / scales).max()):.2g} of its size")


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
