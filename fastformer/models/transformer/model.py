"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""

import os
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.backends.tuples import replaced
from fastformer.blocks.composed import Context, Rotation
from fastformer.blocks.layout import Layout
from fastformer.models import folders
from fastformer.models.output import Output
from fastformer.models.transformer.cache import CachedDecoder, UncachedDecoder
from fastformer.models.transformer.config import TransformerConfig
from fastformer.models.transformer.generation import Allowed, SearchLimits, beam_search
from fastformer.models.transformer.layers import Stack
from fastformer.models.transformer.positions import rotation, sinusoids
from fastformer.models.transformer.sampling import Sampling, sample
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


class Generated(Output):
    sequences: Tensor
    sequences_scores: Tensor


class Transformer(nn.Module):
    """`embedding` is the target's and the output projection, and by default the source's too."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        if not isinstance(config, TransformerConfig):
            raise TypeError(f"config must be a TransformerConfig, not {type(config).__name__}")
        self.config = config
        self.embedding = _embedding(config)
        self.encoder = Stack(config, config.num_encoder_layers, is_decoder=False)
        self.decoder = Stack(config, config.num_decoder_layers, is_decoder=True)
        if not config.share_embeddings:
            self.source_embedding = _embedding(config)
        if config.positions == "learned":  # they start as the sinusoids, which saves steps
            table = sinusoids(torch.arange(config.max_positions), config.d_model)
            self.source_positions, self.target_positions = (
                nn.Embedding.from_pretrained(table.clone(), freeze=False) for _ in range(2)
            )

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
                target.pack(labels, _IGNORED).long(),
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
        num_return_sequences: int = 1,
        return_dict_in_generate: bool = False,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
        allowed_tokens: Allowed | None = None,
    ) -> Any:
        """The best output for each row, as [B, length]: start token, tokens, end token, padding.

        One beam is greedy search. A score is log-probability / length ** length_penalty. By
        default a row may grow to twice its source's length plus 50; one that reaches its limit has
        no end token. Without a mask, padding is found by its id. Dropout is always off.

        A row's `num_return_sequences` outputs are adjacent, best first. `return_dict_in_generate`
        gives them as `.sequences`, beside `.sequences_scores`.
        """
        config = self.config
        if attention_mask is None:
            attention_mask = input_ids != config.pad_token_id
        source = self._layout("input_ids", input_ids, attention_mask)
        least, most = self._token_limits(source, min_new_tokens, max_new_tokens)
        beams = arguments.count("num_beams", num_beams)
        results = arguments.count("num_return_sequences", num_return_sequences)
        if min(beams, results) < 1:
            raise ValueError(f"{'num_return_sequences' if beams else 'num_beams'} must not be 0")
        sampling = Sampling(temperature, top_k, top_p, generator)
        if do_sample and beams > 1:
            raise ValueError("do_sample draws without a beam: leave out num_beams")
        if not do_sample and sampling != Sampling():
            raise ValueError("temperature, top_k, top_p and generator need do_sample=True")
        if not do_sample and results > beams:
            raise ValueError(f"num_return_sequences is {results}, and num_beams only {beams}")
        length_penalty = arguments.finite_number("length_penalty", length_penalty)
        limits = SearchLimits(beams, length_penalty, least, most, results, allowed_tokens)

        training = [module for module in self.modules() if module.training]
        self.eval()
        try:
            memory = self._encode(input_ids, source)
            decoder = (CachedDecoder if use_cache else UncachedDecoder)(self, memory, source)
            if do_sample:
                sequences, scores = sample(decoder, limits, config, sampling)
            else:
                sequences, scores = beam_search(decoder, limits, config)
        finally:
            for module in training:
                module.training = True
        if return_dict_in_generate:
            return Generated.of(sequences=sequences, sequences_scores=scores)
        return sequences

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

    def _token_limits(self, source: Layout, least: int, most: int | None) -> tuple[int, Tensor]:
        least, longest = arguments.count("min_new_tokens", least), self.config.longest
        if most is not None and arguments.count("max_new_tokens", most) < max(1, least):
            raise ValueError(f"max_new_tokens must be at least {max(1, least)}, not {most}")
        if longest and (most or least) > longest:
            name = "max_new_tokens" if most else "min_new_tokens"
            raise ValueError(f"{name} is {most or least}, and max_positions only {longest}")
        usual = (2 * source.slots()[0].sum(1) + 50).clamp(least, longest)
        return least, usual if most is None else usual.fill_(most)

    def _encode(self, ids: Tensor, source: Layout, weights: list[Tensor] | None = None) -> Tensor:
        embedded, turns = self._embed_packed("source", ids, source)
        rate = self._attention_dropout
        return self.encoder(
            embedded, Context(source, None, None, rate, weights=weights, rotation=turns)
        )

    def _decode(
        self,
        ids: Tensor,
        target: Layout,
        memory: Tensor,
        source: Layout,
        weights: list[Tensor] | None = None,
    ) -> Tensor:
        embedded, turns = self._embed_packed("target", ids, target)
        causal, rate = replaced(target, causal=True), self._attention_dropout
        return self.decoder(
            embedded, Context(causal, memory, source, rate, weights=weights, rotation=turns)
        )

    def _embed_packed(
        self, side: str, ids: Tensor, layout: Layout
    ) -> tuple[Tensor, Rotation | None]:
        """Positions count real tokens, so padding may be anywhere."""
        length = min(layout.length, self.config.longest or layout.length)
        places = layout.pack(layout.slots()[0].cumsum(1) - 1)
        return self._embed(side, layout.pack(ids), torch.arange(length, device=ids.device), places)

    def _embed(
        self, side: str, ids: Tensor, positions: Tensor, places: Tensor | None = None
    ) -> tuple[Tensor, Rotation | None]:
        """Token i stands at `positions[places[i]]`. Without `places`, all share one position."""
        config, scale = self.config, self.config.d_model**0.5
        is_separate = side == "source" and not config.share_embeddings
        embedded = (self.source_embedding if is_separate else self.embedding)(ids)
        if config.positions == "rotary":
            own = positions if places is None else positions[places]
            return embedded * scale, rotation(own, config.d_model // config.nhead)
        if config.positions == "learned":
            table = getattr(self, f"{side}_positions")(positions)
        else:
            table = sinusoids(positions, config.d_model)
        encoded = table if places is None else table.index_select(0, places)
        return encoded.to(embedded.dtype).add(embedded, alpha=scale), None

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
        if (longest := self.config.longest) and ids.shape[1] > longest and len(ids):
            length = ids.shape[1] if mask is None else int((mask != 0).sum(1).max())
            if length > longest:
                raise ValueError(
                    f"{name} has a row of {length} tokens, and max_positions is {longest}: "
                    "learned positions end there"
                )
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


def _embedding(config: TransformerConfig) -> nn.Embedding:
    embedding = nn.Embedding(config.vocab_size, config.d_model)
    nn.init.normal_(embedding.weight, std=config.d_model**-0.5)
    return embedding
