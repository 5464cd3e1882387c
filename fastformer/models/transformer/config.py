"""The sizes and options of the encoder-decoder."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

POSITIONS = ("sinusoidal", "learned", "rotary")


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """Sizes have `torch.nn.Transformer`'s names. The defaults are the paper's base model."""

    vocab_size: int = 37000
    d_model: int = 512
    nhead: int = 8
    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    dim_feedforward: int = 2048
    dropout: float = 0.1  # on the embeddings and on each sub-layer's output
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    norm_first: bool = False
    pad_token_id: int = 0
    bos_token_id: int = 1
    eos_token_id: int = 2
    positions: str = "sinusoidal"
    max_positions: int = 1024  # of learned ones; the others have no limit
    share_embeddings: bool = True  # the source's with the target's, which are also the output's

    is_encoder_decoder: ClassVar[bool] = True

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "TransformerConfig":
        """`tiny`, `base` or `big`, with any fields changed."""
        if name not in PRESETS:
            raise ValueError(f"the preset must be one of {', '.join(PRESETS)}, not {name!r}")
        return cls(**PRESETS[name] | changes)

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                valid, expected = isinstance(value, bool), "True or False"
            elif field.type is float:
                valid, expected = isinstance(value, int | float) and 0 <= value < 1, "in [0, 1)"
            elif name == "positions":
                valid, expected = value in POSITIONS, f"one of {', '.join(POSITIONS)}"
            elif name.endswith("_token_id"):
                valid = isinstance(value, int) and 0 <= value < self.vocab_size
                expected = f"a token of the vocabulary of {self.vocab_size}"
            else:
                valid, expected = isinstance(value, int) and value > 0, "a positive integer"
            if not valid:
                raise ValueError(f"{name} must be {expected}, not {value!r}")
        if self.d_model % self.nhead:
            raise ValueError(f"nhead, {self.nhead}, must divide d_model, {self.d_model}")
        if self.positions == "rotary" and (head_size := self.d_model // self.nhead) % 2:
            raise ValueError(f"rotary positions need an even d_model / nhead, not {head_size}")

    @property
    def longest(self) -> int | None:
        """The most tokens that a source or a target may have."""
        return self.max_positions if self.positions == "learned" else None


PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "vocab_size": 6000,
        "d_model": 128,
        "nhead": 4,
        "num_encoder_layers": 4,
        "num_decoder_layers": 4,
        "dim_feedforward": 256,
        "dropout": 0.2,
    },
    "base": {},
    "big": {"d_model": 1024, "nhead": 16, "dim_feedforward": 4096, "dropout": 0.3},
}
