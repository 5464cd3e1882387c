"""Importing this package registers attn_implementation="fastformer" with transformers."""

from transformers import AttentionInterface as _AttentionInterface
from transformers import AttentionMaskInterface as _AttentionMaskInterface

from fastformer.huggingface import attention as _attention
from fastformer.huggingface import masks as _masks
from fastformer.huggingface import support as _support

_AttentionInterface.register(_support.NAME, _attention.attention_forward)
# Without a mask function under the same name, transformers drops the mask silently.
_AttentionMaskInterface.register(_support.NAME, _masks.create_mask)
_support.warn_of_unfit_models()
