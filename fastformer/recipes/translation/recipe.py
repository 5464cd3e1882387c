"""How each preset trains."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastformer.models import TransformerConfig
from fastformer.recipes.settings import Settings


@dataclass(frozen=True)
class Start:
    """A trained model, which brings its sizes and its vocabulary."""

    folder: Path
    dropout: float | None = None


@dataclass(frozen=True)
class Recipe:
    config: TransformerConfig | Start  # a new model's vocabulary size is an upper bound
    settings: Settings
    batch_tokens: int  # a side, in each step, over all processes
    label_smoothing: float = 0.1
    max_length: int = 256
    lowercase: bool = False

    def options(self) -> dict[str, Any]:
        """Those that are neither the model's nor the loop's."""
        return {k: v for k, v in vars(self).items() if k not in ("config", "settings")}


# The paper's rate, d_model^−0.5 · min(step^−0.5, step · warmup^−1.5), written by its peak.
_PAPER = Settings(
    learning_rate=(512 * 4000) ** -0.5,
    warmup_steps=4000,
    schedule="inverse_sqrt",
    betas=(0.9, 0.98),
    eps=1e-9,
    max_steps=100_000,
    micro_batch_tokens=12_500,  # both sides together
    save_every=1500,
    validate_every=1500,
    average=5,
)
_TINY = replace(
    _PAPER,
    learning_rate=0.004,
    warmup_steps=800,
    max_steps=5000,
    save_every=100,
    validate_every=500,
    average=10,
)
_BIG = replace(
    _PAPER,
    learning_rate=(1024 * 4000) ** -0.5,
    max_steps=300_000,
    micro_batch_tokens=6250,
    save_every=600,
    validate_every=3000,
    average=20,
)
# A trained model moves gently, whatever its size.
FROM_MODEL = Settings(
    learning_rate=2e-4,
    betas=_PAPER.betas,
    eps=_PAPER.eps,
    epochs=3,
    micro_batch_tokens=_BIG.micro_batch_tokens,
    save_every=500,
    validate_every=500,
)
RECIPES = {
    "tiny": Recipe(TransformerConfig.preset("tiny"), _TINY, batch_tokens=4096),
    "base": Recipe(TransformerConfig.preset("base"), _PAPER, batch_tokens=25_000),
    "big": Recipe(TransformerConfig.preset("big"), _BIG, batch_tokens=25_000),
}
PARSERS = {
    "tiny": Recipe(
        TransformerConfig.preset("tiny", vocab_size=2000, norm_first=True),
        replace(_TINY, warmup_steps=400, max_steps=8000, validate_every=1000),
        batch_tokens=2048,
    ),
    "base": Recipe(
        TransformerConfig.preset("base", vocab_size=16000, norm_first=True, dropout=0.2),
        replace(_PAPER, max_steps=30_000),
        batch_tokens=8192,
    ),
}
