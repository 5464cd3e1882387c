"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""

import os
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.blocks.composed import Context
from fastformer.blocks.layout import Layout
from fastformer.models import folders
from fastformer.models.output import Output
from fastformer.models.transformer.cache import CachedDecoder, UncachedDecoder
from fastformer.models.transformer.config import TransformerConfig
from fastformer.models.transformer.generation import SearchLimits, beam_search
from fastformer.models.transformer.layers import Stack, sinusoids
from fastformer.ops import arguments
from fastformer.ops.cross_entropy import linear_cross_entropy
from fastformer.ops.linear import linear

_MODEL_TYPE = "fastformer-transformer"
_IGNORED = -100


class TransformerOutput(Output):
    """Everything is zero at padding. Attentions are one [B, H, Lq, Lk] for each layer."""

    loss: Tensor
    logits: Tensor  # [B, T, vocabulary]; None when training with labels
    decoder_attentions: tuple[Tensor, ...]
    cross_attentions: tuple[Tensor, ...]
    encoder_attentions: tuple[Tensor, ...]


class Transformer(nn.Module):
    """One matrix serves as both embeddings and the output projection."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        if not isinstance(config, TransformerConfig):
            raise TypeError(f"config must be a TransformerConfig, not {type(config).__name__}")
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embedding.weight, std=config.d_model**-0.5)
        self.encoder = Stack(config, config.num_encoder_layers, is_decoder=False)
        self.decoder = Stack(config, config.num_decoder_layers, is_decoder=True)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        label_smoothing: float = 0.0,
        output_attentions: bool = False,
    ) -> TransformerOutput:
        """Tensors are [B, length]. Masks are nonzero at real tokens; labels of −100 are ignored.

        Without `decoder_input_ids`, the decoder reads the labels shifted right.
        """
        source = self._layout("input_ids", input_ids, attention_mask)
        if labels is not None:
            self._check_ids("labels", labels, _IGNORED)
        if decoder_input_ids is None:
            if labels is None:
                raise ValueError("pass decoder_input_ids or labels; to translate, call generate")
            known = labels.where(labels != _IGNORED, self.config.pad_token_id)
            decoder_input_ids = F.pad(known, (1, 0), value=self.config.bos_token_id)[:, :-1]
            if decoder_attention_mask is None:  # nothing after the last label can matter
                decoder_attention_mask = (labels != _IGNORED).flip(1).cumsum(1).flip(1)
        target = self._layout("decoder_input_ids", decoder_input_ids, decoder_attention_mask)
        arguments.check_shape("labels", labels, decoder_input_ids.shape, "as decoder_input_ids")
        if len(input_ids) != len(decoder_input_ids):
            raise ValueError(f"{len(input_ids)} sources cannot have {target.batch} targets")

        encoded: list[Tensor] | None = [] if output_attentions else None
        decoded: list[Tensor] | None = [] if output_attentions else None
        memory = self._encode(input_ids, source, encoded)
        hidden = self._decode(decoder_input_ids, target, memory, source, decoded)
        loss = logits = None
        if labels is not None:
            loss = linear_cross_entropy(
                hidden,
                self.embedding.weight,
                target.pack(labels).long(),
                label_smoothing=label_smoothing,
            )
        if labels is None or not self.training:
            logits = target.unpack(self._logits(hidden))
        if encoded is None or decoded is None:
            return TransformerOutput.of(loss=loss, logits=logits)
        return TransformerOutput.of(
            loss=loss,
            logits=logits,
            decoder_attentions=tuple(decoded[::2]),
            cross_attentions=tuple(decoded[1::2]),
            encoder_attentions=tuple(encoded),
        )

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        use_cache: bool = True,
    ) -> Tensor:
        """The best output for each row, as [B, length]: start token, tokens, end token, padding.

        One beam is greedy search. A score is log-probability / length ** length_penalty. By
        default a row may grow to twice its source's length plus 50; one that reaches its limit has
        no end token. Without a mask, padding is found by its id. Dropout is always off.
        """
        config = self.config
        if attention_mask is None:
            attention_mask = input_ids != config.pad_token_id
        source = self._layout("input_ids", input_ids, attention_mask)
        least = arguments.count("min_new_tokens", min_new_tokens)
        most = (2 * source.slots()[0].sum(1) + 50).clamp(min=least)
        if max_new_tokens is not None:
            if arguments.count("max_new_tokens", max_new_tokens) < max(1, least):
                raise ValueError(
                    f"max_new_tokens must be at least {max(1, least)}, not {max_new_tokens}"
                )
            most.fill_(max_new_tokens)
        if arguments.count("num_beams", num_beams) < 1:
            raise ValueError("num_beams must be at least 1, not 0")
        length_penalty = arguments.finite_number("length_penalty", length_penalty)
        limits = SearchLimits(num_beams, length_penalty, least, most)

        training = [module for module in self.modules() if module.training]
        self.eval()
        try:
            memory = self._encode(input_ids, source)
            decoder = (CachedDecoder if use_cache else UncachedDecoder)(self, memory, source)
            return beam_search(decoder, limits, config)
        finally:
            for module in training:
                module.training = True

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        config = {"model_type": _MODEL_TYPE, **asdict(self.config)}
        folders.write_model(save_directory, config, self.state_dict())

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **changes: Any
    ) -> "Transformer":
        """Loads a folder, on the CPU and in evaluation mode. `changes` replace config fields."""
        path = folders.locate(pretrained_model_name_or_path, folders.CONFIG)
        stored = folders.read_json(path)
        if (kind := stored.pop("model_type", None)) != _MODEL_TYPE:
            raise folders.FolderError(f"{path} describes a {kind!r} model, not a {_MODEL_TYPE!r}")
        try:
            config = TransformerConfig(**stored | changes)
        except (TypeError, ValueError) as error:
            raise folders.FolderError(f"cannot configure the model of {path}: {error}") from None
        with torch.device("meta"):
            model = cls(config)
        path = folders.locate(pretrained_model_name_or_path, folders.WEIGHTS)
        # Copies, since the tensors read are views of the file.
        weights = {name: tensor.clone() for name, tensor in folders.read_tensors(path).items()}
        try:
            model.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise folders.FolderError(f"{path} does not fit its configuration: {error}") from None
        return model.eval()

    def _encode(self, ids: Tensor, source: Layout, weights: list[Tensor] | None = None) -> Tensor:
        context = Context(source, None, None, self._attention_dropout, weights=weights)
        return self.encoder(self._embed_packed(ids, source), context)

    def _decode(
        self,
        ids: Tensor,
        target: Layout,
        memory: Tensor,
        source: Layout,
        weights: list[Tensor] | None = None,
    ) -> Tensor:
        causal = target._replace(causal=True)
        context = Context(causal, memory, source, self._attention_dropout, weights=weights)
        return self.decoder(self._embed_packed(ids, target), context)

    def _embed_packed(self, ids: Tensor, layout: Layout) -> Tensor:
        """Positions count real tokens, so padding may be anywhere."""
        table = sinusoids(torch.arange(ids.shape[1], device=ids.device), self.config.d_model)
        positions = layout.pack(layout.slots()[0].cumsum(1)) - 1
        return self._embed(layout.pack(ids), table.index_select(0, positions))

    def _embed(self, ids: Tensor, encoded_positions: Tensor) -> Tensor:
        embedded = self.embedding(ids)
        return encoded_positions.to(embedded.dtype).add(embedded, alpha=self.config.d_model**0.5)

    def _logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.embedding.weight)

    @property
    def _attention_dropout(self) -> float:
        return self.config.attention_dropout if self.training else 0.0

    def _layout(self, name: str, ids: Tensor, mask: Tensor | None) -> Layout:
        mask_name = name.replace("input_ids", "attention_mask")
        self._check_ids(name, ids)
        arguments.check_tensors({name: ids}, {mask_name: mask})
        arguments.check_shape(mask_name, mask, ids.shape, f"as {name}")
        if mask is None:
            return Layout.full(ids.shape[0], ids.shape[1], ids.device)
        return Layout.packed(mask != 0)

    def _check_ids(self, name: str, ids: Tensor, ignored: int = 0) -> None:
        arguments.check_tensors({"the model": self.embedding.weight, name: ids}, {})
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must hold integer token ids, not {ids.dtype}")
        if ids.dim() != 2:
            raise ValueError(f"{name} must be [batch, length], not {list(ids.shape)}")
        if ids.is_cpu:  # on a GPU, looking would synchronise
            size = self.config.vocab_size
            wrong = ids[((ids < 0) | (ids >= size)) & (ids != ignored)]
            if len(wrong):
                raise IndexError(f"{name} holds {int(wrong[0])}, outside the vocabulary of {size}")
