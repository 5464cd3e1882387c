"""A span head takes a softmax over a row's positions, of which padding must not be one."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ENDS = {"start_logits": "start_positions", "end_logits": "end_positions"}


def span_loss(outputs: Any, inputs: Mapping[str, Any], real: Tensor | None = None) -> Tensor:
    """As in transformers, an answer that lies outside its example is ignored."""
    losses = []
    for logits_name, target_name in ENDS.items():
        logits = outputs[logits_name]
        length = logits.shape[1]
        target = inputs[target_name].to(logits.device).reshape(-1).clamp(0, length)
        if real is not None:
            inside = F.pad(real.to(logits.device), (0, 1)).gather(1, target[:, None])[:, 0]
            target = target.where(inside, length)
        losses.append(F.cross_entropy(logits, target, ignore_index=length))
    return (losses[0] + losses[1]) / 2


def exclude_padding(outputs: Any, inputs: Mapping[str, Any], real: Tensor | None) -> None:
    if real is None or any(
        name not in outputs or outputs[name].shape != real.shape for name in ENDS
    ):
        return
    for name in ENDS:
        logits = outputs[name]
        outputs[name] = logits.where(real.to(logits.device), torch.finfo(logits.dtype).min)
    if "loss" in outputs:
        outputs["loss"] = span_loss(outputs, inputs, real)
