"""How an op's file in `reference` describes calls for `fastformer check` and `bench` to make.

The file defines:
- `samples(on_gpu)`, which gives `Samples`;
- `operands(op, normal, *sizes, **options)`, where `op` is the public function and `normal(*shape,
  deviation=1)` draws a tensor;
- `cost(*sizes, **options)`, of a forward and a backward pass;
- `USUAL_FEATURES`, those of the call that `fastformer info` reports on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

Function = Callable[..., Tensor]
Dropout = Callable[[Tensor], Tensor]

SMALL_SIZES = ((16, 128), (256, 256))  # tokens and width


class Sample(NamedTuple):
    case: str
    sizes: tuple[int, ...]  # the tokens, and then widths
    options: tuple[tuple[str, Any], ...]
    has_target: bool  # so it is timed beside torch.compile, and in bf16 on a CPU too


def sample(case: str, *sizes: int, has_target: bool = False, **options: Any) -> Sample:
    return Sample(case, sizes, tuple(options.items()), has_target)


class Samples(NamedTuple):
    check: Sequence[Sample]  # at sizes that span several tiles and end inside one
    quick: Sequence[Sample]
    full: Sequence[Sample]
    small: Sequence[Sample]  # where the fixed cost of a call matters most


class Cost(NamedTuple):
    flops: float = 0  # in the matrix products that the result needs
    elements_moved: int = 0  # at least, for an op that is bound by memory


@dataclass(frozen=True)
class Operands:
    """Every function takes the values of `inputs`, in order."""

    inputs: dict[str, Tensor]
    grad_out: Tensor | None  # None for a forward pass alone
    ours: Function
    formula: Function  # in plain torch ops; also takes `dropout`, a function of one tensor
    # Which elements `ours` keeps after `seed()`, and how many it could have kept. Dropout depends
    # only on the seed and the position, so special inputs make the mask visible in the output.
    find_kept: Callable[[Callable[[], object]], tuple[Tensor, int]] | None = None
    fused: dict[str, Function] = field(default_factory=dict)  # torch's own kernels
