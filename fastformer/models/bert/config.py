"""The sizes of a BERT, under Hugging Face's field names."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

from torch import nn

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 512,
    },
    "base": {},
    "large": {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "type_vocab_size",
)
_PROBLEM_TYPES = (None, "regression", "single_label_classification", "multi_label_classification")
# Any other value of these makes a model that computes something else with the same weights.
_FIXED = {
    "model_type": "bert",
    "is_decoder": False,
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
}


@dataclass(kw_only=True)
class BertConfig:
    """The defaults are BERT-base. `num_labels` and `id2label` each follow from the other."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    num_labels: int = None  # type: ignore[assignment]
    id2label: dict[int, str] = None  # type: ignore[assignment]
    problem_type: str | None = None

    # What Trainer and peft read besides
    model_type: ClassVar[str] = "bert"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["last_hidden_state"]
    use_return_dict: ClassVar[bool] = True
    bos_token_id: ClassVar[int | None] = None
    eos_token_id: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        if self.num_labels is None:
            self.num_labels = len(self.id2label) if self.id2label else 2
        for name in (*_SIZES, "num_labels"):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size {self.hidden_size} is not a multiple of "
                f"num_attention_heads {self.num_attention_heads}"
            )
        for name, allowed in (("hidden_act", tuple(ACTIVATIONS)), ("problem_type", _PROBLEM_TYPES)):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        labels = {int(index): label for index, label in (self.id2label or {}).items()}  # as in JSON
        if all(label == f"LABEL_{index}" for index, label in labels.items()):
            labels = {index: f"LABEL_{index}" for index in range(self.num_labels)}
        if sorted(labels) != list(range(self.num_labels)):
            raise ValueError(f"id2label must have the keys 0 to {self.num_labels - 1}: {labels}")
        self.id2label = labels

    @property
    def label2id(self) -> dict[str, int]:
        return {label: index for index, label in self.id2label.items()}

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "BertConfig":
        """`tiny`, `base` or `large`, with any fields changed."""
        if name not in PRESETS:
            raise ValueError(f"the preset must be one of {', '.join(PRESETS)}, not {name!r}")
        return cls(**PRESETS[name] | changes)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], **changes: Any) -> "BertConfig":
        """From the contents of a config.json. Fields that do not bear on the result are left."""
        for name, value in _FIXED.items():
            if saved.get(name) not in (value, None):
                raise ValueError(f"{name} is {saved[name]!r}, and only {value!r} is supported")
        known = {field.name: saved[field.name] for field in fields(cls) if field.name in saved}
        changes.pop("label2id", None)  # habitually passed beside id2label, which implies it
        if "id2label" in changes:
            known.pop("num_labels", None)
        elif changes.get("num_labels") not in (None, len(known.get("id2label") or ())):
            known.pop("id2label", None)
        return cls(**known | changes)

    def to_dict(self) -> dict[str, Any]:
        config = replace(self)  # checks any field that was assigned later
        saved = asdict(config) | {"model_type": "bert", "label2id": config.label2id}
        del saved["num_labels"]
        return saved

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def get_text_config(self) -> "BertConfig":
        return self
