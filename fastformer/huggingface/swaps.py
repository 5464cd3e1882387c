"""What `accelerate` changes in Hugging Face models."""

from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.bert import modeling_bert
from transformers.models.distilbert import modeling_distilbert
from transformers.models.roberta import modeling_roberta
from transformers.models.xlm_roberta import modeling_xlm_roberta

from fastformer.huggingface import attention, bert, masked_lm
from fastformer.huggingface.internals import IMPLEMENTATION_ATTRIBUTE, attention_implementation
from fastformer.huggingface.support import NAME, takes_backend
from fastformer.nn.swapping import assign, computes_as, logger

_BERT_PARTS = {
    "Encoder": bert.Encoder,
    "Layer": bert.Layer,
    "Attention": bert.Attention,
    "SelfAttention": bert.SelfAttention,
    "SelfOutput": bert.Output,
    "Intermediate": bert.Intermediate,
    "Output": bert.Output,
}
_BERT_COPIES = {
    "Bert": modeling_bert,
    "Roberta": modeling_roberta,
    "XLMRoberta": modeling_xlm_roberta,
}

FUSED_CLASSES: dict[type, type] = {
    **{
        getattr(source, prefix + name): part
        for prefix, source in _BERT_COPIES.items()
        for name, part in _BERT_PARTS.items()
    },
    modeling_distilbert.Transformer: bert.Encoder,
    modeling_distilbert.TransformerBlock: bert.DistilLayer,
    modeling_distilbert.DistilBertSelfAttention: bert.DistilSelfAttention,
    modeling_distilbert.FFN: bert.DistilFeedForward,
    modeling_bert.BertForMaskedLM: masked_lm.BertMaskedLM,
    modeling_bert.BertForPreTraining: masked_lm.BertPreTraining,
    modeling_roberta.RobertaForMaskedLM: masked_lm.RobertaMaskedLM,
    modeling_xlm_roberta.XLMRobertaForMaskedLM: masked_lm.RobertaMaskedLM,
    modeling_distilbert.DistilBertForMaskedLM: masked_lm.DistilBertMaskedLM,
}


def swap_attention(root: nn.Module, undo: ExitStack) -> list[str]:
    """Switch each model within `root` that can take our attention, and name the outermost."""
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel)]
    taken, kept_configs = [], set()
    for model in models:
        if reason := _reason_to_keep_attention(model):
            logger.info("left the attention of %s alone: %s", type(model).__name__, reason)
            kept_configs.add(id(model.config))
        elif any("Attention" in type(module).__name__ for module in model.modules()):
            taken.append(model)
    # A user's head on a stock body shares its configuration, and rarely declares any support.
    kept_configs -= {id(model.config) for model in taken}

    for model in taken:
        for config in _configs(model, kept_configs):
            assign(config, IMPLEMENTATION_ATTRIBUTE, NAME, undo)
        # Unpickling this reference imports the package, which registers the name.
        assign(model, "_fastformer_attention", attention.attention_forward, undo)
    inner = {id(module) for model in taken for module in list(model.modules())[1:]}
    return [type(model).__name__ for model in taken if id(model) not in inner]


def _reason_to_keep_attention(model: PreTrainedModel) -> str | None:
    if not takes_backend(type(model)):
        return "transformers has no fused attention for it"
    if model.config.output_attentions:
        return 'transformers saves a config with output_attentions only under "eager"'
    if attention_implementation(model.config) not in ("sdpa", NAME) and any(
        map(_is_custom_attention, model.modules())
    ):
        return "its own attention would be handed another kind of mask"
    return None


def _is_custom_attention(module: nn.Module) -> bool:
    classes = type(module).__mro__
    if isinstance(module, (bert.Part, nn.MultiheadAttention)):
        return False
    if not any("Attention" in base.__name__ for base in classes):
        return False
    stock = next((base for base in classes if base.__module__.startswith("transformers")), None)
    return stock is None or not computes_as(module, stock)


def _configs(model: PreTrainedModel, kept: set[int]) -> Iterator[PreTrainedConfig]:
    """Masks may be built from one configuration and used under another, so all change together."""
    pending = [getattr(module, "config", None) for module in model.modules()]
    seen = set(kept)
    while pending:
        config = pending.pop()
        if isinstance(config, PreTrainedConfig) and id(config) not in seen:
            seen.add(id(config))
            pending += [getattr(config, name, None) for name in config.sub_configs]
            yield config
