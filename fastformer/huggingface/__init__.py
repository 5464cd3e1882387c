"""Importing this package registers attn_implementation="fastformer" with transformers."""

import transformers as _transformers
from torch.torch_version import TorchVersion as _Version

from fastformer.version import OLDEST_TRANSFORMERS as _OLDEST

if _Version(_transformers.__version__) < _OLDEST:
    raise ImportError(
        f"fastformer needs transformers {_OLDEST} or later, and found {_transformers.__version__}"
    )

from transformers import AttentionInterface as _AttentionInterface
from transformers import AttentionMaskInterface as _AttentionMaskInterface

from fastformer.huggingface import attention as _attention
from fastformer.huggingface import implementation as _implementation
from fastformer.huggingface import masks as _masks
from fastformer.huggingface import support as _support

_AttentionInterface.register(_support.NAME, _attention.attention_forward)
# Without a mask function under the same name, transformers drops the mask silently.
_AttentionMaskInterface.register(_support.NAME, _masks.create_mask)
_support.warn_of_unfit_models()
_implementation.give_way_to_continuous_batching()
