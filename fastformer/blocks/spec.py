"""What a Transformer layer computes, and where its module keeps the parts. No tensors live here.

A string is a dotted path of attributes from the layer. What kind of norm or projection stands
there follows from its class; see `leaves`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class Weights:
    """A projection that is two bare parameters of a module."""

    module: str
    weight: str
    bias: str


@dataclass(frozen=True)
class Rate:
    """A dropout rate that is a bare number, in force while `owner` is in training mode."""

    path: str
    owner: str


Projection = str | Weights
Dropout = str | Rate | None  # a string leads to a dropout module


@dataclass(frozen=True)
class Attention:
    # Side by side, their outputs are the queries, the keys and the values.
    inputs: tuple[Projection, ...]
    output: str
    head_size: str
    dropout: Dropout = None
    scale: str | float | None = None  # 1/√head_size by default
    cross: bool = False  # keys and values come from the memory
    head_norms: tuple[str, str] | None = None  # of each query's and each key's features
    # Which features form the pairs that the call's rotation turns; see `ff.rotary`.
    rotary: Literal["halves", "interleaved"] | None = None
    softcap: str | None = None  # what it leads to may be None


@dataclass(frozen=True)
class FeedForward:
    input: str
    activation: str | Callable[[Tensor], Tensor]
    output: str
    dropout: Dropout = None


@dataclass(frozen=True)
class GatedFeedForward:
    # Side by side, their outputs are the gate, which is activated, and what that multiplies.
    inputs: tuple[str, ...]
    activation: str | Callable[[Tensor], Tensor]
    output: str
    dropout: Dropout = None


@dataclass(frozen=True)
class Step:
    """x = post(x + dropout(inner(body(pre(x))))), where any norm may be absent."""

    body: Attention | FeedForward | GatedFeedForward
    pre: str | None = None
    post: str | None = None
    dropout: Dropout = None
    inner: str | None = None


@dataclass(frozen=True, eq=False)  # made once, and looked up by identity on every call
class Block:
    steps: tuple[Step, ...]
    # A norm that this layer applies on behalf of the next one's first step, to fuse it with its
    # own last sum. The layer then gives, and the next takes, the normalised tokens beside `x`.
    closing: str | None = None

    def norm_after(self, index: int) -> str | None:
        """The norm that reads a step's sum and leaves the sum in place."""
        if self.steps[index].post is not None:
            return None
        return self.steps[index + 1].pre if index + 1 < len(self.steps) else self.closing
