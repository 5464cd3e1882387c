"""How a batch's tokens lie in memory, and which of them may attend to which."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastformer.backends.interface import bound
from fastformer.backends.tuples import replaced
from fastformer.ops import fixed_size
from fastformer.ops.attention import Window, attention, packed_attention


class Layout(NamedTuple):
    """Travels down a stack of layers in the place of its masks.

    | Kind      | Tokens                            | Has                          |
    | padded    | [B, L, ...], or [L, B, ...]       | no `cu_seqlens`              |
    | flattened | [tokens, ...] or [1, tokens, ...] | `cu_seqlens`                 |
    | packed    | the same, out of a padded batch   | `cu_seqlens`, `real`, `rows` |

    The mask, the bias, causality and the window restrict whoever attends to these tokens. There are
    no properties, which torch 2.8's compiler cannot trace on a named tuple.
    """

    batch: int
    length: int  # with padding; no sequence is longer
    cu_seqlens: Tensor | None = None  # [B + 1]
    real: Tensor | None = None  # bool [B, L]
    rows: Tensor | None = None  # [tokens]: where each token lies among the B·L slots
    time_major: bool = False
    mask: Tensor | None = None  # True to attend; 4 axes that broadcast to [B, H, Lq, L]
    bias: Tensor | None = None  # added to the scores; shaped likewise
    causal: bool = False  # aligned bottom-right, as is the window
    window: Window | None = None
    spare: Tensor | None = None  # bool [tokens]: at a fixed size, the rows past the last sequence

    @staticmethod
    def packed(real: Tensor, tokens: int | None = None) -> "Layout":
        """Synchronises with the host once, unless it is told how many `tokens` are real.

        At a fixed size it never does, and `tokens` is a bound.
        """
        flat, spare = real.flatten(), None
        if sizes := fixed_size.sizes_for(real):
            rows, spare = fixed_size.wanted_first(flat, tokens or sizes.rows(real))
        else:
            rows = (flat.nonzero() if tokens is None else flat.nonzero_static(size=tokens))[:, 0]
        cu_seqlens = F.pad(real.sum(1, dtype=torch.int32).cumsum(0, dtype=torch.int32), (1, 0))
        return Layout(real.shape[0], real.shape[1], cu_seqlens, real, rows, spare=spare)

    @staticmethod
    def full(batch: int, length: int, device: torch.device) -> "Layout":
        """Packed, with no padding. That takes no synchronisation, so a CUDA graph can hold it."""
        cu_seqlens = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
        real = torch.ones(batch, length, dtype=torch.bool, device=device)
        return Layout(batch, length, cu_seqlens, real, torch.arange(batch * length, device=device))

    @staticmethod
    def flattened(cu_seqlens: Tensor, longest: int) -> "Layout":
        return Layout(cu_seqlens.shape[0] - 1, longest, cu_seqlens)

    def restricted(self, term: Tensor | None) -> "Layout":
        """With one more mask, if `term` is boolean, or else one more bias."""
        if term is None:
            return self
        if term.dim() < 4:
            term = term[(None,) * (4 - term.dim())]
        if term.dtype == torch.bool:
            return replaced(self, mask=term if self.mask is None else self.mask & term)
        return replaced(self, bias=term if self.bias is None else self.bias + term)

    def pack(self, padded: Tensor, filler: int = 0) -> Tensor:
        """[B, L, ...] to [tokens, ...]. Spare rows get `filler`."""
        packed = padded.flatten(0, 1).index_select(0, self.slots()[1])
        return packed if self.spare is None else packed.masked_fill_(self._spare(packed), filler)

    def unpack(self, packed: Tensor) -> Tensor:
        """[tokens, ...] to [B, L, ...], with zeros for the padding."""
        if self.spare is not None:
            packed = packed.masked_fill(self._spare(packed), 0)
        padded = packed.new_zeros((self.batch * self.length, *packed.shape[1:]))
        return padded.index_copy_(0, self.slots()[1], packed).unflatten(
            0, (self.batch, self.length)
        )

    def slots(self) -> tuple[Tensor, Tensor]:
        """`real` and `rows`. A flattened batch gets those of padding on the right."""
        if self.real is not None and self.rows is not None:
            return self.real, self.rows
        assert self.cu_seqlens is not None
        positions = torch.arange(self.length, device=self.cu_seqlens.device)
        real = positions < self.cu_seqlens.diff()[:, None]
        if fixed_size.sizes_for(real):
            raise RuntimeError("a flattened batch cannot be padded without reading its offsets")
        return real, real.flatten().nonzero()[:, 0]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: "Layout | None" = None,
        return_weights: bool = False,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, shaped as `query`, and if asked the weights [B, H, Lq, Lk], zero at padding.

        Tensors are the tokens' axes followed by [H, D]. `keys` is the layout of `key` and `value`
        where that is not this one. `options` are those of `attention`.
        """
        keys = self if keys is None else keys
        options |= {"causal": keys.causal, "window": keys.window}
        mask, bias = keys.mask, keys.bias
        unmasked = mask is None and bias is None and not return_weights
        if unmasked and self.cu_seqlens is not None and keys.cu_seqlens is not None:
            options |= {"max_seqlen_q": bound(self.length), "max_seqlen_k": bound(keys.length)}
            tokens = query.flatten(0, -3), key.flatten(0, -3), value.flatten(0, -3)
            out = packed_attention(*tokens, self.cu_seqlens, keys.cu_seqlens, **options)
            return (out if query.dim() == 3 else out[None]), None

        if keys.cu_seqlens is not None:
            mask = keys.restricted(keys.slots()[0][:, None, None]).mask
        if bias is not None and bias.dtype != query.dtype:
            bias = bias.float()
        heads = self._by_head(query), keys._by_head(key), keys._by_head(value)
        options |= {"mask": mask, "bias": bias}
        weights = None
        if return_weights:
            out, weights = attention(*heads, return_weights=True, **options)
        else:
            out = attention(*heads, **options)
        if self.cu_seqlens is None:
            return out.permute((2, 0, 1, 3) if self.time_major else (0, 2, 1, 3)), weights
        if weights is not None:
            weights = weights.where(self.slots()[0][:, None, :, None], 0)
        out = self.pack(out.transpose(1, 2))
        return (out if query.dim() == 3 else out[None]), weights

    def _spare(self, packed: Tensor) -> Tensor:
        assert self.spare is not None
        return self.spare.view(-1, *[1] * (packed.dim() - 1))

    def _by_head(self, tokens: Tensor) -> Tensor:
        """[B, H, L, D]."""
        if self.cu_seqlens is not None:
            tokens = self.unpack(tokens.flatten(0, -3))
        return tokens.permute((1, 2, 0, 3) if self.time_major else (0, 2, 1, 3))


class Cross(NamedTuple):
    """Travels in the place of cross-attention's mask."""

    queries: Layout
    keys: Layout


def warn_not_packed(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"skip_padding has no effect on this call: {reason}", stacklevel=2)
