"""Where things are now that pickles name by a released path.

To move or rename a class or function that `tests/released` names, add a line to `MOVED`. The old
module may stay or go. Nothing is imported until its old name is asked for.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

# Both sides are relative to the package.
MOVED = {
    "huggingface.bert.Attention": "nn.chains.Chain",
    "huggingface.bert.DistilFeedForward": "nn.chains.Chain",
    "huggingface.bert.DistilLayer": "huggingface.layers.WholeLayer",
    "huggingface.bert.DistilSelfAttention": "nn.chains.Chain",
    "huggingface.bert.Encoder": "huggingface.packing.encoder.Encoder",
    "huggingface.bert.Intermediate": "nn.chains.Chain",
    "huggingface.bert.Layer": "huggingface.layers.WholeLayer",
    "huggingface.bert.Output": "nn.chains.Chain",
    "huggingface.bert.SelfAttention": "nn.chains.Chain",
    "huggingface.masked_lm.BertMaskedLM": "huggingface.losses.LanguageModel",
    "huggingface.masked_lm.BertPreTraining": "huggingface.losses.LanguageModel",
    "huggingface.masked_lm.DistilBertMaskedLM": "huggingface.losses.LanguageModel",
    "huggingface.masked_lm.RobertaMaskedLM": "huggingface.losses.LanguageModel",
    "models.bert.BertForPreTraining": "models.bert.language_heads.BertForPreTraining",
    "models.bert.BertForSequenceClassification": (
        "models.bert.task_heads.BertForSequenceClassification"
    ),
    "models.bert.BertForTokenClassification": "models.bert.task_heads.BertForTokenClassification",
    "models.bert.BertModel": "models.bert.model.BertModel",
    "models.bert.BertOutput": "models.bert.model.BertOutput",
    "models.bert_config.BertConfig": "models.bert.config.BertConfig",
    "models.bert_embedder.BertEmbedder": "models.bert.embedder.BertEmbedder",
    "models.bert_embedder.Embedded": "models.bert.embedder.Embedded",
    "models.bert_encoder.Embeddings": "models.bert.encoder.Embeddings",
    "models.bert_encoder.Layer": "models.bert.encoder.Layer",
    "models.bert_tokenizer.WordPieces": "models.bert.tokenizer.WordPieces",
    "models.transformer.Transformer": "models.transformer.model.Transformer",
    "models.transformer.TransformerOutput": "models.transformer.model.TransformerOutput",
    "models.transformer_config.TransformerConfig": "models.transformer.config.TransformerConfig",
    "models.transformer_layers.Layer": "models.transformer.layers.Layer",
    "models.transformer_layers.Stack": "models.transformer.layers.Stack",
    "recipes.bert.tables.Columns": "recipes.headers.Columns",
    "recipes.bert.tables.read_table": "recipes.tables.read_table",
}

_PATHS = {f"fastformer.{old}": f"fastformer.{new}" for old, new in MOVED.items()}
_OLD_MODULES = {path.rpartition(".")[0] for path in _PATHS}
# Plain data, often stored beside a state_dict.
_CONFIGS = (
    "fastformer.models.bert_config.BertConfig",
    "fastformer.models.transformer_config.TransformerConfig",
)


def install() -> None:
    """Makes the old paths resolve. The package calls it once its own imports are done."""
    sys.meta_path.insert(0, _Finder())
    for name in _OLD_MODULES & sys.modules.keys():
        _forward_old_names(sys.modules[name])
    # With weights_only, torch.load imports nothing, and knows an allowed class by today's path.
    torch.serialization.add_safe_globals([(_find(*path.rsplit(".", 1)), path) for path in _CONFIGS])


def _find(old_module: str, old_name: str) -> Any:
    if (path := _PATHS.get(f"{old_module}.{old_name}")) is None:
        raise AttributeError(f"module {old_module!r} has no attribute {old_name!r}")
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def _forward_old_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_find, module.__name__)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), ModuleSpec(name, None))
        spec.loader = _Loader(spec)
        return spec


class _Loader(Loader):
    """Loads a module as usual if it still exists, and as an empty one if not."""

    def __init__(self, spec: ModuleSpec) -> None:
        self.spec, self.usual = spec, spec.loader

    def exec_module(self, module: ModuleType) -> None:
        if self.usual:
            self.spec.loader = module.__loader__ = self.usual
            self.usual.exec_module(module)
        _forward_old_names(module)
