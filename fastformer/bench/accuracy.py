"""The accuracy rule that every back end meets.

The oracle is the plain formula in float64. With e the largest error of that formula in the dtype
under test and m = max(1, largest |oracle value|), an output is within 2e + f·m and a gradient
within 3e + f·m, where f is 4e-6 for fp32 and the dtype's epsilon otherwise.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

OUTPUT = "output"
Results = Mapping[str, Tensor]  # OUTPUT and the gradients


@dataclass(frozen=True)
class Comparison:
    quantity: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound  # False for NaN


def apply_rule(
    ours: Results, formula: Callable[[torch.dtype], Results], dtype: torch.dtype
) -> list[Comparison]:
    """`formula` gives the plain formula's results for the same inputs cast to a dtype."""
    oracle, plain = formula(torch.float64), formula(dtype)
    if not all(tensor.isfinite().all() for tensor in plain.values()):
        plain = {name: tensor.to(dtype) for name, tensor in formula(torch.float32).items()}
    floor = 4e-6 if dtype == torch.float32 else torch.finfo(dtype).eps
    sizes = {name: _largest(tensor) for name, tensor in oracle.items()}
    largest_gradient = max((size for name, size in sizes.items() if name != OUTPUT), default=0)

    comparisons = []
    for name, exact in oracle.items():
        factor, size = (2, sizes[name]) if name == OUTPUT else (3, sizes[name] or largest_gradient)
        bound = factor * _largest(plain[name] - exact) + floor * max(1, size)
        comparisons.append(Comparison(name, _largest(ours[name] - exact), bound))
    return comparisons


def compare_drop_rate(kept: int, eligible: int, dropout_p: float, bits: int = 16) -> Comparison:
    """Within five standard deviations, plus the rounding of p to so many bits."""
    deviation = (dropout_p * (1 - dropout_p) / eligible) ** 0.5
    return Comparison("drop rate", abs(1 - kept / eligible - dropout_p), 5 * deviation + 2**-bits)


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item()
