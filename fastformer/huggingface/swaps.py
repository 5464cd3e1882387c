"""The only classes that `accelerate` knows by name: encoders that can pack without a probe."""

from transformers.models.bert.modeling_bert import BertEncoder
from transformers.models.distilbert.modeling_distilbert import Transformer
from transformers.models.roberta.modeling_roberta import RobertaEncoder
from transformers.models.xlm_roberta.modeling_xlm_roberta import XLMRobertaEncoder

from fastformer.huggingface.packing.encoder import Encoder

FUSED_CLASSES: dict[type, type] = dict.fromkeys(
    (BertEncoder, RobertaEncoder, XLMRobertaEncoder, Transformer), Encoder
)
