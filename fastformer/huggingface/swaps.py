"""The classes that `accelerate` swaps in Hugging Face models."""

from transformers.models.bert import modeling_bert
from transformers.models.distilbert import modeling_distilbert
from transformers.models.roberta import modeling_roberta
from transformers.models.xlm_roberta import modeling_xlm_roberta

from fastformer.huggingface import bert
from fastformer.huggingface.packing.encoder import Encoder

_BERT_PARTS = {
    "Encoder": Encoder,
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
    modeling_distilbert.Transformer: Encoder,
    modeling_distilbert.TransformerBlock: bert.DistilLayer,
    modeling_distilbert.DistilBertSelfAttention: bert.DistilSelfAttention,
    modeling_distilbert.FFN: bert.DistilFeedForward,
}
