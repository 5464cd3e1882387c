"""The twin of `ff.models.Transformer`, made of `torch.nn.Transformer` and stock ops alone."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.models import Transformer
from fastformer.models.transformer.model import TransformerOutput


class StockTransformer(nn.Module):
    """A post-norm model's weights, and its dropout in the same places. Padding is on the right.

    Tensors are [length, batch, width] inside, the layout in which torch's layers copy least.
    """

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        config = self.config = model.config
        with torch.device("meta"):
            sizes = config.d_model, config.nhead, config.dim_feedforward, config.dropout
            # Given its stacks, nn.Transformer adds no final norms, which the paper does not have.
            encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(*sizes),
                config.num_encoder_layers,
                enable_nested_tensor=False,
            )
            decoder = nn.TransformerDecoder(
                nn.TransformerDecoderLayer(*sizes), config.num_decoder_layers
            )
            self.embedding = nn.Embedding(config.vocab_size, config.d_model)
            self.dropout = nn.Dropout(config.dropout)
            self.stacks = nn.Transformer(*sizes[:2], custom_encoder=encoder, custom_decoder=decoder)
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = config.attention_dropout
            if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout.p = config.activation_dropout

        self.to_empty(device=model.device)
        with torch.no_grad():
            for weight, parts in zip(self.parameters(), counterparts(model), strict=True):
                weight.copy_(torch.cat(parts))

    def forward(
        self,
        input_ids: Tensor,
        decoder_input_ids: Tensor,
        labels: Tensor,
        label_smoothing: float,
        attention_mask: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
    ) -> TransformerOutput:
        """Causality hides the target's padding, and without its mask torch has a faster kernel."""
        padding = None if attention_mask is None else attention_mask == 0
        hidden = self.decode(decoder_input_ids, self.encode(input_ids, padding), padding)
        logits = F.linear(hidden, self.embedding.weight).flatten(0, 1)
        loss = F.cross_entropy(logits, labels.T.flatten(), label_smoothing=label_smoothing)
        return TransformerOutput.of(loss=loss)

    def encode(self, ids: Tensor, padding: Tensor | None) -> Tensor:
        return self.stacks.encoder(self._embed(ids), src_key_padding_mask=padding)

    def decode(self, ids: Tensor, memory: Tensor, padding: Tensor | None) -> Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], ids.device)
        return self.stacks.decoder(
            self._embed(ids), memory, causal, memory_key_padding_mask=padding, tgt_is_causal=True
        )

    def _embed(self, ids: Tensor) -> Tensor:
        width = self.config.d_model
        columns = torch.arange(width, device=ids.device)
        positions = torch.arange(ids.shape[1], device=ids.device)[:, None, None]
        angles = positions / 10000 ** (columns // 2 * 2 / width)
        encoded = angles.sin().where(columns % 2 == 0, angles.cos())
        return self.dropout(self.embedding(ids.T) * width**0.5 + encoded)


class StockDecoder:
    """For `beam_search`. `nn.Transformer` has no cache, so each step runs over whole prefixes."""

    def __init__(self, model: StockTransformer, input_ids: Tensor, attention_mask: Tensor) -> None:
        self.model, self.padding = model, attention_mask == 0
        self.memory = model.encode(input_ids, self.padding)

    def next_logits(self, prefixes: Tensor) -> Tensor:
        hidden = self.model.decode(prefixes, self.memory, self.padding)
        return F.linear(hidden[-1], self.model.embedding.weight)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        self.memory, self.padding = self.memory[:, hypotheses], self.padding[hypotheses]


def counterparts(model: Transformer) -> Iterator[list[Tensor]]:
    """For each of the twin's parameters in order, those of `model` that it joins end to end."""
    yield [model.embedding.weight]
    layers: list[Any] = [*model.encoder.layers, *model.decoder.layers]
    for layer in layers:
        linears, norms = [[layer.self_qkv], [layer.self_out]], [[layer.self_norm]]
        if hasattr(layer, "cross_query"):
            linears += [[layer.cross_query, layer.cross_key_value], [layer.cross_out]]
            norms += [[layer.cross_norm]]
        linears += [[layer.expand], [layer.contract]]
        for modules in (*linears, *norms, [layer.feed_forward_norm]):
            yield [module.weight for module in modules]
            yield [module.bias for module in modules]
