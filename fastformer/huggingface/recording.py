"""What transformers' output hooks are recording in the current forward pass."""

from typing import Any

import torch
from torch import nn

from fastformer.huggingface.internals import recorded_outputs


def wants_weights(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("output_attentions")
    if asked is None:
        asked = getattr(getattr(module, "config", None), "output_attentions", False)
    if asked:
        return True
    # GPT-2 and others do not hand the argument down, so only the hooks know.
    recording = any(name.endswith("attentions") for name in recorded_outputs())
    if torch.compiler.is_compiling() or not module.training:
        return recording
    # Checkpointing repeats the call within the backward pass, where it must take the same path.
    if torch._C._current_graph_task_id() == -1:
        vars(module)["_fastformer_recording"] = recording
    return vars(module).get("_fastformer_recording", False)
