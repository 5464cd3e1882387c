"""Attention that does not go through transformers' interface, inside a layer that runs packed.

It gets padded tensors and its stock mask. Its projections still run on the kept tokens alone.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fastformer.blocks.layout import Layout
from fastformer.huggingface.packing.arguments import Padded


class OwnAttention(nn.Module):
    takes_relative_bias = False  # for its [B, H, L, L] bias, whenever the kernels can serve it

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        carrier = next((value for value in given if isinstance(value, Padded)), None)
        if carrier is None:
            return super().forward(*args, **kwargs)
        layout = carrier.layout
        tokens = next(value for value in given if isinstance(value, Tensor))
        hidden = layout.unpack(tokens.squeeze(0))

        def padded(value: Any) -> Any:
            if isinstance(value, Padded):
                return value.mask
            if isinstance(value, Tensor) and value.shape == tokens.shape:  # such as a residual
                return hidden if value is tokens else layout.unpack(value.squeeze(0))
            return value

        # A copy that lasts for this call, so that nothing shared is ever changed.
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        if layout.batch > 1:  # or a table of one row could pass for tokens
            vars(view)["_modules"] = {
                name: _Projection(child, layout, hidden, tokens) if _is_linear(child) else child
                for name, child in self._modules.items()
            }
        outputs = view._attend_padded(
            layout, *map(padded, args), **{name: padded(value) for name, value in kwargs.items()}
        )
        if isinstance(outputs, Tensor):
            return layout.pack(outputs)[None]
        rest = (_without_dropped_rows(value, layout) for value in outputs[1:])
        return type(outputs)((layout.pack(outputs[0])[None], *rest))

    def _attend_padded(self, layout: Layout, *args: Any, **kwargs: Any) -> Any:
        """Called on the copy, which it may change."""
        return super().forward(*args, **kwargs)


class _Projection:
    def __init__(self, linear: Any, layout: Layout, hidden: Tensor, tokens: Tensor) -> None:
        self._parts = linear, layout, hidden, tokens

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        linear, layout, hidden, tokens = self._parts
        if args or kwargs or x.ndim != 3 or x.shape[:2] != layout[:2]:
            return linear(x, *args, **kwargs)
        return layout.unpack(linear(tokens if x is hidden else layout.pack(x)[None]).squeeze(0))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parts[0], name)


def _is_linear(module: nn.Module | None) -> bool:
    """Adapters and quantised layers have the attribute too."""
    return module is not None and "in_features" in vars(module)


def _without_dropped_rows(value: Any, layout: Layout) -> Any:
    """Attention weights get zeros there, as they do from the kernels."""
    is_weights = isinstance(value, Tensor) and value.ndim == 4
    if is_weights and (value.shape[0], value.shape[2]) == layout[:2] and layout.batch > 1:
        return value.where(layout.slots()[0][:, None, :, None], 0)
    return value
