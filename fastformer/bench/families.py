"""Training steps of Hugging Face's most used families, stock and under `ff.accelerate`.

Each has its published widths and random weights. Depth and vocabulary are cut by the same factor,
which keeps the shares that the layers, the head and the optimizer have in the whole model's step.
"""

import functools
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from fastformer.bench.bert import SORTED
from fastformer.bench.lengths import Batch, typical_batches
from fastformer.bench.steps import COMPILED, STOCK
from fastformer.bench.translation import TransformerStep
from fastformer.bench.users_model import NO_FLAGS, OTHER_BATCH, TEXT_BATCH, UsersModelStep
from fastformer.bench.workload import Contender

_LORA = "+lora"  # of rank 8, on every projection


class Family(NamedTuple):
    kind: str
    head: str
    layers: int  # kept, in each stack
    of: int
    vocabulary: int  # as published
    settings: dict[str, Any]


def _sizes(width: int, heads: int, inner: int, **others: Any) -> dict[str, Any]:
    return {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner} | others


def _both_stacks(width: int, heads: int, inner: int, **others: Any) -> dict[str, Any]:
    sizes = {"attention_heads": heads, "ffn_dim": inner}
    sides = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    return {"d_model": width} | sides | others


_BASE, _CLASSES = _sizes(768, 12, 3072), "SequenceClassification"
_DEBERTA_V3 = _BASE | {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "pooler_hidden_size": 768,
}
_SMOLLM2 = _sizes(576, 9, 1536, num_key_value_heads=3, tie_word_embeddings=True)
_QWEN3 = _sizes(1024, 16, 3072, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True)
_MARIAN = _both_stacks(512, 8, 2048, activation_function="swish")

TEXT = {
    "electra-base": Family("electra", _CLASSES, 3, 12, 30522, _BASE | {"embedding_size": 768}),
    "modernbert-base": Family("modernbert", _CLASSES, 4, 22, 50368, {}),
    "mpnet-base": Family("mpnet", _CLASSES, 3, 12, 30527, _BASE),
    "deberta-v3-base": Family("deberta-v2", _CLASSES, 3, 12, 128100, _DEBERTA_V3),
    "gpt2": Family("gpt2", "CausalLM", 2, 12, 50257, {}),
    "smollm2-135m": Family("llama", "CausalLM", 5, 30, 49152, _SMOLLM2),
    "qwen3-0.6b": Family("qwen3", "CausalLM", 1, 28, 151936, _QWEN3),
    "bart-base": Family("bart", "Seq2SeqLM", 1, 6, 50265, _both_stacks(768, 12, 3072)),
    "marian": Family("marian", "Seq2SeqLM", 2, 6, 58101, _MARIAN),
    "t5": Family("t5", "Seq2SeqLM", 2, 6, 32128, {}),
}
UNPADDED = {
    "vit-base": Family("vit", "ImageClassification", 3, 12, 0, _BASE),
    "whisper-tiny": Family("whisper", "SpeechSeq2Seq", 1, 4, 51865, _both_stacks(384, 6, 1536)),
}
CASES = (*TEXT, f"smollm2-135m{_LORA}", f"qwen3-0.6b{_LORA}", *UNPADDED)
FULL_CASES = ("smollm2-135m", "modernbert-base", f"qwen3-0.6b{_LORA}")
WHOLE = {"whole-smollm2": TEXT["smollm2-135m"]._replace(layers=30)}  # for its peak memory


@dataclass(frozen=True)
class FamilyStep(UsersModelStep):
    """One typical batch. Ours has `skip_padding`, and with a language model `skip_logits`."""

    op = "family_step"

    model: Any = field(init=False, repr=False, compare=False)

    @staticmethod
    def of(case: str, dtype: torch.dtype, sentences: tuple[int, ...]) -> "FamilyStep":
        if case in UNPADDED:
            return FamilyStep(case, dtype, OTHER_BATCH)
        return FamilyStep(case, dtype, TEXT_BATCH, sentences=sentences)

    def __getattr__(self, name: str) -> Any:
        """The model is built only once it is needed."""
        if name != "model":
            raise AttributeError(name)
        return _stock(self.case)

    @property
    def gradient_floor(self) -> float:  # type: ignore[override]
        """T5 has ReLU, whose kink rounding carries a few units across, in the stock model too."""
        return TransformerStep.gradient_floor if _family(self.case).kind == "t5" else 0

    @property
    def size(self) -> str:
        family = _family(self.case)
        return f"{self.batch}-{family.layers}of{family.of}-layers"

    def obstacle(self) -> str | None:
        needed = ("transformers", "peft") if self.case.endswith(_LORA) else ("transformers",)
        missing = [package for package in needed if find_spec(package) is None]
        return f"needs {' and '.join(missing)}" if missing else None

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (STOCK, SORTED) if self.sentences else (STOCK,)

    def contender(self, name: str, device: torch.device) -> Contender:
        """Only trained weights have Adam's moments."""
        held = sum(p.nbytes * (3 if p.requires_grad else 1) for p in self.model.parameters())
        return replace(super().contender(name, device), resident_bytes=held)

    def _batches(self, name: str) -> list[Batch]:
        return typical_batches(self.sentences, self.batch, 1, name == SORTED)


@dataclass(frozen=True)
class FullStep(FamilyStep):
    """Rows of one length, so that no gain comes from padding. Nobody fills a key-value cache."""

    op = "full_step"

    @staticmethod
    def each(dtype: torch.dtype) -> list["FullStep"]:
        steps = [FullStep(case, dtype, 2, sentences=(512,)) for case in FULL_CASES]
        return steps + [FullStep(case + _LORA, dtype, 4, sentences=(512,)) for case in WHOLE]

    @property
    def size(self) -> str:
        return super().size.replace("-", f"x{self.sentences[0]}-", 1)

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (STOCK,) if self.case.removesuffix(_LORA) in WHOLE else (STOCK, COMPILED, NO_FLAGS)

    def build(self, name: str, device: torch.device) -> nn.Module:
        model: Any = super().build(name, device)
        model.config.use_cache = False
        if name == COMPILED:
            torch.compiler.reset()  # earlier workloads would count against the recompile limit
            for layer in model.modules():
                if type(layer).__name__.endswith(("DecoderLayer", "EncoderLayer")):
                    layer.compile(dynamic=False)
        return model

    def _batches(self, name: str) -> list[Batch]:
        return [self.sentences * self.batch]


def _family(case: str) -> Family:
    return (TEXT | UNPADDED | WHOLE)[case.removesuffix(_LORA)]


@functools.lru_cache(maxsize=1)
def _stock(case: str) -> Any:
    import transformers

    kind, head, layers, of, vocabulary, settings = _family(case)
    settings = settings | {"num_hidden_layers": layers}
    if vocabulary:
        settings |= {"vocab_size": vocabulary * layers // of, "pad_token_id": 1}
        settings |= dict.fromkeys(("bos_token_id", "eos_token_id", "decoder_start_token_id"), 2)
    if "Seq2Seq" in head:
        settings["num_decoder_layers" if kind == "t5" else "decoder_layers"] = layers
    if kind == "modernbert":
        settings |= {"cls_token_id": 2, "sep_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    if not case.endswith(_LORA):
        return model
    import peft

    adapters = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters)
