"""A training step of any Hugging Face model, as it was loaded and under `ff.accelerate`."""

import copy
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import fastformer as ff
from fastformer.bench.bert import MASKED_SHARE, SORTED
from fastformer.bench.lengths import Batch, typical_batches
from fastformer.bench.steps import IGNORED, STOCK, Inputs, TrainingStep, precision, random_tokens
from fastformer.bench.workload import OURS

NO_FLAGS = "no-flags"  # accelerated with its padding and logits, to tell the kernels' gain apart
TEXT_BATCH, OTHER_BATCH = 32, 4
_SENTENCE_BATCHES = 3
_TRANSCRIPT_TOKENS = 24
_AUDIO_SAMPLES = 64_000  # four seconds
_RANDOM_RATES = re.compile("drop|jitter|mask_(time|feature)_prob")


def load(name: str) -> Any:
    """In fp32, with its saved head. A folder with only a configuration gets random weights."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_class = getattr(transformers, (config.architectures or [""])[0], None)
    model_class = saved_class or transformers.AutoModel
    if Path(name).is_dir() and not any(
        path.suffix in (".safetensors", ".bin") for path in Path(name).iterdir()
    ):
        torch.manual_seed(0)
        return (saved_class or model_class.from_config)(config).float()
    return model_class.from_pretrained(name, dtype=torch.float32)


def reads_text(model: Any) -> bool:
    return model.main_input_name == "input_ids"


@dataclass(frozen=True)
class UsersModelStep(TrainingStep):
    """With AdamW and the model's own dropout, on random inputs. Text has the given lengths."""

    op = "model_step"

    batch: int
    model: Any = field(repr=False)
    sentences: tuple[int, ...] = field(default=(), repr=False)  # none unless it reads text

    @property
    def size(self) -> str:
        return str(self.batch)

    @property
    def unit(self) -> str:  # type: ignore[override]
        return "real tokens" if self.sentences else "examples"

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (STOCK, SORTED, NO_FLAGS) if self.sentences else (STOCK,)

    def build(self, name: str, device: torch.device) -> nn.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `remark` tells them
            return self._build(name, device)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, lr=2e-5, fused=True)

    def inputs(self, name: str) -> list[Inputs]:
        if self.sentences:
            return [self._text(batch) for batch in self._batches(name)]
        return [self._signal() | self._targets((_TRANSCRIPT_TOKENS,) * self.batch)]

    def real_tokens(self, name: str) -> float:
        return fmean(map(sum, self._batches(name))) if self.sentences else self.batch

    def loss(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """A language model's own. Any other's first output is reduced over its real positions."""
        outputs = model(**inputs)
        if "labels" in inputs:
            return outputs.loss
        first, mask = outputs[0], inputs.get("attention_mask")
        if mask is not None and first.shape[:2] == mask.shape:
            first = first[mask.bool()]
        return first.float().cos().mean()

    def without_dropout(self, model: nn.Module) -> nn.Module:
        """Many families keep a rate in a plain attribute, or read it from their configuration."""
        for module in model.modules():
            for attributes in map(vars, (module, getattr(module, "config", module))):
                for name, value in attributes.items():
                    if isinstance(value, float) and _RANDOM_RATES.search(name):
                        attributes[name] = 0.0
        return super().without_dropout(model)

    def remark(self, device: torch.device) -> str:
        """What one step swapped, packed and fused, and all that `accelerate` had to say."""
        inputs = {name: tensor.to(device) for name, tensor in self.inputs(OURS)[0].items()}
        logger, handler = logging.getLogger("fastformer"), _Lines()
        level = logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                model = self._build(OURS, device).train()
                with precision(device, self.dtype):
                    self.loss(model, inputs)  # may include a proof that packing is safe
                    with ff.trace() as calls:
                        self.loss(model, inputs)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

        ops = Counter(call.op for call in calls)
        parts = [*handler.lines]
        parts.append(f"a step runs {', '.join(f'{n} × {op}' for op, n in ops.items()) or 'no op'}")
        if self.sentences:
            real, padded = self.real_tokens(OURS) / self.batch, fmean(map(max, self._batches(OURS)))
            parts.append(f"{real:.1f} real tokens a row, padded to {padded:.1f}")
            attended = ops["packed_attention"] + ops["attention"]
            parts.append(f"{ops['packed_attention']} of {attended} attention calls are packed")
        parts += [str(w.message) for w in caught if issubclass(w.category, UserWarning)]
        return "; ".join(dict.fromkeys(parts))

    def _build(self, name: str, device: torch.device) -> nn.Module:
        model = copy.deepcopy(self.model).to(device)
        if name == OURS:
            has_head = self._head() is not None
            return ff.accelerate(model, skip_padding=bool(self.sentences), skip_logits=has_head)
        return ff.accelerate(model) if name == NO_FLAGS else model

    def _head(self) -> str | None:
        if self.model.get_output_embeddings() is None:
            return None
        if self.model.config.is_encoder_decoder:
            return "sequence-to-sequence"
        if self.model.can_generate():
            return "causal"
        return "masked" if type(self.model).__name__.endswith(("MaskedLM", "LMHeadModel")) else None

    def _batches(self, name: str) -> list[Batch]:
        config = self.model.config.get_text_config()
        longest = (getattr(config, "max_position_embeddings", None) or 512) - 2  # RoBERTa's offset
        lengths = [min(length, longest) if longest > 0 else length for length in self.sentences]
        return typical_batches(lengths, self.batch, _SENTENCE_BATCHES, name == SORTED)

    def _tokens(self, lengths: Batch, seed: int = 0) -> tuple[Tensor, Tensor]:
        config = self.model.config.get_text_config()
        ordinary = range(config.vocab_size // 4, config.vocab_size // 2)  # special ones lie at ends
        tokens, is_real = random_tokens(lengths, max(lengths), ordinary, seed)
        if (
            isinstance(end := getattr(config, "eos_token_id", None), int)
            and end < config.vocab_size
        ):
            tokens[torch.arange(len(lengths)), torch.tensor(lengths) - 1] = end  # BART's heads' cue
        return tokens.where(is_real, getattr(config, "pad_token_id", None) or 0), is_real

    def _text(self, lengths: Batch) -> Inputs:
        tokens, is_real = self._tokens(lengths)
        inputs = {"input_ids": tokens, "attention_mask": is_real.long()}
        if self._head() == "masked":
            draw = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0))
            is_real = is_real & (draw < MASKED_SHARE).index_fill(1, torch.tensor([1]), True)
        if self._head() in ("masked", "causal"):
            return inputs | {"labels": tokens.where(is_real, IGNORED)}
        return inputs | self._targets(lengths)

    def _targets(self, lengths: Batch) -> Inputs:
        if not self.model.config.is_encoder_decoder:
            return {}
        tokens, is_real = self._tokens(lengths, seed=1)
        if self._head() is None:
            return {"decoder_input_ids": tokens, "decoder_attention_mask": is_real.long()}
        return {"labels": tokens.where(is_real, IGNORED)}

    def _signal(self) -> Inputs:
        name, config = self.model.main_input_name, self.model.config
        shape: tuple[int, ...]
        if name == "pixel_values":
            side = getattr(config, "image_size", 224)
            shape = (getattr(config, "num_channels", 3), side, side)
        elif name == "input_features" and hasattr(config, "max_source_positions"):
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        elif name == "input_values":
            shape = (_AUDIO_SAMPLES,)
        else:
            raise ValueError(f"the benchmark cannot make up its input, `{name}`")
        return {name: torch.randn(self.batch, *shape, generator=torch.Generator().manual_seed(0))}


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())
