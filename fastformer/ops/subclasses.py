"""Tensors that may be more than their memory: sharded, quantised, nested, or a mere symbol."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from fastformer.backends import choice

_ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # and tracers' stand-ins


def why_no_kernel(*tensors: Any) -> str | None:
    """Only torch's own functions reach what a subclass overrides."""
    for tensor in tensors:
        kind = type(tensor)
        if kind in _ORDINARY or not isinstance(tensor, Tensor):
            continue
        if choice.named_backend() == "auto" or _overrides_ops(kind):
            return f"no kernel takes the tensor subclass {kind.__name__}"
    return None


def _overrides_ops(kind: type) -> bool:
    own = [vars(base) for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__]
    return any("__torch_function__" in names or "__torch_dispatch__" in names for names in own)


def is_causal_bias(kind: type) -> bool:
    """By name, because importing torch's class imports its compiler."""
    return kind.__name__ == "CausalBias" and kind.__module__ == "torch.nn.attention.bias"
