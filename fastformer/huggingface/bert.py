"""Fused parts for the layers of BERT, RoBERTa, XLM-R and DistilBERT.

Each class goes in front of a stock class and works on its submodules. The layer and its attention
are still called as modules, so transformers' hooks record hidden states and weights as before.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import activations

from fastformer.huggingface.attention import attention_forward
from fastformer.huggingface.masks import padding_of
from fastformer.huggingface.recording import recorded_outputs, wants_weights
from fastformer.huggingface.support import NAME
from fastformer.nn import fusion
from fastformer.nn.packing import Packing, warn_not_packed

_ACTIVATIONS: dict[type, str] = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.SiLUActivation: "silu",
}


def _activation_name(activation: Any) -> str | None:
    if fusion.is_plain(activation, *_ACTIVATIONS):
        return _ACTIVATIONS[type(activation)]
    return fusion.activation_name(activation)


class Part(nn.Module):
    """Its attributes, and the `forward` that `super()` finds, are those of the stock class."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class SelfAttention(Part):
    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        cached = any(c is not None for c in (*args, *map(kwargs.get, ("cache", "past_key_values"))))
        packed = isinstance(attention_mask, Packing)
        if not packed and (cached or self.config._attn_implementation != NAME):
            return super().forward(hidden_states, attention_mask, *args, **kwargs)

        projected = fusion.project_each(hidden_states, *self._projections())
        query, key, value = (t.unflatten(-1, (-1, self.attention_head_size)) for t in projected)
        rate = self.dropout.p if self.training else 0.0
        if packed:
            out, weights = attention_mask.attend(
                query,
                key,
                value,
                return_weights=wants_weights(self, kwargs),
                dropout_p=rate,
                scale=self.scaling,
            )
        else:
            query, key, value = (t.transpose(1, 2) for t in (query, key, value))
            out, weights = attention_forward(
                self, query, key, value, attention_mask, rate, self.scaling, **kwargs
            )
        return self._finish(out.flatten(-2)), weights

    def _projections(self) -> tuple[nn.Module, ...]:
        return self.query, self.key, self.value

    def _finish(self, merged_heads: Tensor) -> Tensor:
        return merged_heads


class DistilSelfAttention(SelfAttention):
    def _projections(self) -> tuple[nn.Module, ...]:
        return self.q_lin, self.k_lin, self.v_lin

    def _finish(self, merged_heads: Tensor) -> Tensor:
        return fusion.project(merged_heads, self.out_lin)


class Output(Part):
    """The projection, dropout, residual and norm that close attention and the feed-forward net."""

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        projected = fusion.project(hidden_states, self.dense)
        return fusion.add_and_normalize(projected, self.dropout, input_tensor, self.LayerNorm)


class Intermediate(Part):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.intermediate_act_fn(fusion.project(hidden_states, self.dense))


class Layer(Part):
    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not isinstance(attention_mask, Packing):
            return super().forward(hidden_states, attention_mask, *args, **kwargs)
        # The stock method may split the sequence axis into chunks, and packed tokens have none.
        return self.feed_forward_chunk(self.attention(hidden_states, attention_mask, **kwargs)[0])

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        x, first, second = attention_output, self.intermediate, self.output
        if not (_can_bypass(first, Intermediate) and _can_bypass(second, Output)):
            return second(first(x), x)
        out = fusion.expand_and_contract(
            x, first.dense, first.intermediate_act_fn, None, second.dense, _activation_name
        )
        return fusion.add_and_normalize(out, second.dropout, x, second.LayerNorm)

    def takes_packed_tokens(self) -> bool:
        attention = self.attention
        return isinstance(attention, Attention) and isinstance(attention.self, SelfAttention)


class Attention(Part):
    """Marks a stock holder of `self` and `output`, which hands its mask on unread."""


class DistilFeedForward(Part):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if input.dim() == 3 else self.ff_chunk(input)

    def ff_chunk(self, input: Tensor) -> Tensor:
        return self.dropout(self.before_dropout(input))

    def before_dropout(self, x: Tensor) -> Tensor:
        parts = self.lin1, self.activation, None, self.lin2
        return fusion.expand_and_contract(x, *parts, _activation_name)


class DistilLayer(Part):
    def forward(self, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Tensor:
        attended = self.attention(hidden_states, attention_mask=attention_mask, **kwargs)[0]
        x = fusion.add_and_normalize(attended, None, hidden_states, self.sa_layer_norm)
        if _can_bypass(self.ffn, DistilFeedForward) and not self.ffn.chunk_size_feed_forward:
            out, dropout = self.ffn.before_dropout(x), self.ffn.dropout
        else:
            out, dropout = self.ffn(x), None
        return fusion.add_and_normalize(out, dropout, x, self.output_layer_norm)

    def takes_packed_tokens(self) -> bool:
        return isinstance(self.attention, SelfAttention)


class Encoder(Part):
    skip_padding = False

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        packing = self._packing(hidden_states, attention_mask) if self.skip_padding else None
        if packing is None:
            return super().forward(hidden_states, attention_mask, *args, **kwargs)

        recorded = recorded_outputs().get("hidden_states", [])
        start = len(recorded)
        outputs = super().forward(packing.pack(hidden_states), packing, *args, **kwargs)
        outputs.last_hidden_state = packing.unpack(outputs.last_hidden_state)
        recorded[start:] = [None if h is None else packing.unpack(h) for h in recorded[start:]]
        return outputs

    def _packing(self, hidden_states: Tensor, attention_mask: Tensor | None) -> Packing | None:
        if attention_mask is None:
            return None
        if any(getattr(layer, "is_decoder", False) for layer in self.layer):
            warn_not_packed("the model is a decoder")
        elif not all(
            isinstance(layer, (Layer, DistilLayer)) and layer.takes_packed_tokens()
            for layer in self.layer
        ):
            warn_not_packed("a layer has its own forward")
        elif (found := padding_of(attention_mask)) is None or found[1]:
            warn_not_packed("attention_mask does more than remove padding")
        else:
            return Packing.of(found[0].expand(hidden_states.shape[:2]))
        return None


def _can_bypass(module: nn.Module, part: type) -> bool:
    return isinstance(module, part) and not fusion.is_intercepted(module)
