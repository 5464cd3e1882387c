"""The one table of activations. Each back end's kernel has a formula under each name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def relu_squared(x: Tensor) -> Tensor:
    return F.relu(x).square()


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu_squared": relu_squared,
}

# The functions, and the classes of modules, that are known to compute one of them.
NAMES: dict[Any, str] = {
    **{function: name for name, function in FUNCTIONS.items()},
    torch.relu: "relu",
    nn.ReLU: "relu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
}


def name_of(activation: Any) -> str | None:
    if type(activation) is nn.GELU and activation.approximate == "tanh":
        return "gelu_tanh"
    for known, name in NAMES.items():  # by identity: a user's callable need not be hashable
        if known is activation or known is type(activation):
            return name
    return None
