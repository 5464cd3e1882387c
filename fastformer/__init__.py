"""Fused attention, norm, feed-forward, rotary and loss kernels for PyTorch."""

import torch as _torch

from fastformer import moved as _moved
from fastformer import version as _version

if _torch.__version__ < _version.OLDEST_TORCH:  # TorchVersion compares as a version
    raise ImportError(
        f"fastformer needs torch {_version.OLDEST_TORCH} or later, and found {_torch.__version__}"
    )

from fastformer import models, nn, optim
from fastformer.acceleration import accelerate, restore
from fastformer.backends.choice import use_backend
from fastformer.backends.tracing import trace
from fastformer.ops.attention import attention, packed_attention, scaled_dot_product_attention
from fastformer.ops.cross_entropy import linear_cross_entropy
from fastformer.ops.feed_forward import feed_forward
from fastformer.ops.fixed_size import token_limit
from fastformer.ops.gated_feed_forward import gated_feed_forward
from fastformer.ops.layer_norm import add_layer_norm
from fastformer.ops.rms_norm import add_rms_norm
from fastformer.ops.rotary import rotary
from fastformer.step.training_step import TrainingStep

_moved.install()

__version__ = _version.__version__
__all__ = [
    "TrainingStep",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "feed_forward",
    "gated_feed_forward",
    "linear_cross_entropy",
    "models",
    "nn",
    "optim",
    "packed_attention",
    "restore",
    "rotary",
    "scaled_dot_product_attention",
    "token_limit",
    "trace",
    "use_backend",
]
