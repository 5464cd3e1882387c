"""BERT, RoBERTa, XLM-R and DistilBERT on the block.

Each class goes in front of a stock class. A layer runs as a block unless something has to see the
modules within it. It then runs its stock `forward`, in which the smaller parts are still fused.
"""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn
from transformers import activations as stock_activations

from fastformer.backends import activations
from fastformer.blocks import leaves
from fastformer.blocks.bert import bert_block
from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout
from fastformer.blocks.run import run
from fastformer.blocks.spec import Attention as AttentionSpec
from fastformer.blocks.spec import Block, FeedForward, Rate, Step
from fastformer.huggingface.attention import attention_forward
from fastformer.huggingface.internals import attention_implementation
from fastformer.huggingface.masks import layout_of
from fastformer.huggingface.recording import is_unobserved
from fastformer.huggingface.support import NAME

activations.NAMES |= {
    stock_activations.GELUActivation: "gelu",
    stock_activations.GELUTanh: "gelu_tanh",
    stock_activations.NewGELUActivation: "gelu_tanh",
    stock_activations.FastGELUActivation: "gelu_tanh",
    stock_activations.SiLUActivation: "silu",
}
_STOCK_ONLY = ("cache", "past_key_values", "encoder_hidden_states", "output_attentions")


class Part(nn.Module):
    """Its attributes, and the `forward` that `super()` finds, are those of the stock class."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class WholeLayer(Part):
    block: ClassVar[Block]
    # The modules that the block does not call, by their paths: the attention module first.
    bypassed: ClassVar[tuple[tuple[str, ...], ...]]

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        layout = self._layout(hidden_states, attention_mask, args, kwargs)
        if layout is None:
            return super().forward(hidden_states, attention_mask, *args, **kwargs)
        return run(self.block, self, hidden_states, Context(layout))

    def _layout(self, x: Tensor, mask: Any, args: Any, kwargs: dict[str, Any]) -> Layout | None:
        """None if only the stock `forward` serves this call."""
        for argument in (*args, *map(kwargs.get, _STOCK_ONLY)):
            if argument is not None and argument is not False:
                return None
        modules: list[Any] = []
        for path in self.bypassed:
            module: Any = self
            for name in path:
                module = module._modules[name]
            if not isinstance(module, Part):
                return None
            modules.append(module)
        attention = modules[0]
        if not is_unobserved(modules, kwargs):
            return None
        if isinstance(mask, Layout):
            return mask
        config = attention.config
        if attention_implementation(config) != NAME or config.chunk_size_feed_forward:
            return None
        return layout_of(mask, x, attention.is_causal, kwargs)


class Layer(WholeLayer):
    block = bert_block(
        "attention.self.attention_head_size",
        Rate("attention.self.dropout.p", "attention.self"),
        "attention.self.scaling",
    )
    bypassed = (
        ("attention", "self"),
        ("attention",),
        ("attention", "output"),
        ("intermediate",),
        ("output",),
    )

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        x, first, second = attention_output, self.intermediate, self.output
        if not (_can_bypass(first, Intermediate) and _can_bypass(second, Output)):
            return second(first(x), x)
        out = leaves.expand_and_contract(
            x, first.dense, first.intermediate_act_fn, None, second.dense
        )
        return leaves.add_and_normalize(out, second.dropout, x, second.LayerNorm)


class DistilLayer(WholeLayer):
    block = Block(
        (
            Step(
                AttentionSpec(
                    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
                    "attention.out_lin",
                    "attention.attention_head_size",
                    Rate("attention.dropout.p", "attention"),
                    "attention.scaling",
                ),
                post="sa_layer_norm",
            ),
            Step(
                FeedForward("ffn.lin1", "ffn.activation", "ffn.lin2"),
                post="output_layer_norm",
                dropout="ffn.dropout",
            ),
        )
    )
    bypassed = (("attention",), ("ffn",))


class Attention(Part):
    """Marks a stock holder of `self` and `output`, which hands its mask on unread."""


class SelfAttention(Part):
    """Takes packed tokens also where the model has kept eager attention."""

    projections = ("query", "key", "value")

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(attention_mask, Layout):
            return super().forward(hidden_states, attention_mask, *args, **kwargs)
        projected = leaves.project_each(
            hidden_states, *[getattr(self, n) for n in self.projections]
        )
        query, key, value = (
            t.unflatten(-1, (-1, self.attention_head_size)).transpose(1, 2) for t in projected
        )
        options = attention_mask, self.dropout.p, self.scaling
        out, weights = attention_forward(self, query, key, value, *options, **kwargs)
        return self._finish(out.flatten(-2)), weights

    def _finish(self, merged_heads: Tensor) -> Tensor:
        return merged_heads


class DistilSelfAttention(SelfAttention):
    projections = ("q_lin", "k_lin", "v_lin")

    def _finish(self, merged_heads: Tensor) -> Tensor:
        return leaves.project(merged_heads, self.out_lin)


class Output(Part):
    """The projection, dropout, residual and norm that close attention and the feed-forward net."""

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        projected = leaves.project(hidden_states, self.dense)
        return leaves.add_and_normalize(projected, self.dropout, input_tensor, self.LayerNorm)


class Intermediate(Part):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.intermediate_act_fn(leaves.project(hidden_states, self.dense))


class DistilFeedForward(Part):
    def ff_chunk(self, input: Tensor) -> Tensor:
        out = leaves.expand_and_contract(input, self.lin1, self.activation, None, self.lin2)
        return leaves.add(out, self.dropout, None)


def _can_bypass(module: nn.Module, part: type) -> bool:
    return isinstance(module, part) and not leaves.is_intercepted(module)
