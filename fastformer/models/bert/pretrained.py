"""What every BERT model has besides `forward`, under the names that Trainer and peft call."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastformer.models.bert import checkpoint
from fastformer.models.bert.config import BertConfig
from fastformer.ops.arguments import count

Model = TypeVar("Model", bound="Pretrained")


class Checkpointing(NamedTuple):
    every: int  # layers
    options: dict[str, Any]  # of `torch.utils.checkpoint.checkpoint`


class Pretrained(nn.Module):
    _checkpointing: Checkpointing | None = None  # of the encoder
    _keys_to_ignore_on_save = None  # Trainer reads this when a checkpoint lacks a tied weight

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        if not isinstance(config, BertConfig):
            raise TypeError(
                f"config must be a fastformer.models.BertConfig, not {type(config)}; "
                "see BertConfig.preset and BertConfig.from_dict"
            )
        self.config = config

    @classmethod
    def from_pretrained(
        cls: type[Model],
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        ignore_mismatched_sizes: bool = False,
        **changes: Any,
    ) -> Model:
        """From a folder or the Hugging Face Hub, in fp32 and in eval mode.

        `changes` replace fields of the configuration. Weights that the checkpoint lacks keep their
        initial values, and a warning names them.
        """
        source = checkpoint.Source(name_or_path, revision)
        model = cls(source.config(**changes))
        checkpoint.load_weights(model, source, ignore_mismatched_sizes)
        return model.eval()

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Writes config.json and model.safetensors, which transformers also loads."""
        checkpoint.save(self, self.config, save_directory)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def base_model(self) -> Any:
        return self._modules.get("bert", self)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        tables = {m.weight for m in self.modules() if isinstance(m, nn.Embedding)}
        counted = set(self.parameters()) - (tables if exclude_embeddings else set())
        return sum(p.numel() for p in counted if p.requires_grad or not only_trainable)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.embeddings.word_embeddings

    def get_output_embeddings(self) -> nn.Linear | None:
        return None

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Embedding:
        """New tokens start at the mean of the old ones, or else at random.

        The parameters are new ones, so make the optimizer afterwards.
        """
        words, decoder = self.get_input_embeddings(), self.get_output_embeddings()
        size = len(words.weight) if new_num_tokens is None else new_num_tokens
        if count("new_num_tokens", size) < (least := (words.padding_idx or 0) + 1):
            raise ValueError(f"new_num_tokens must be at least {least}, not {size}")
        if pad_to_multiple_of:
            size += -size % count("pad_to_multiple_of", pad_to_multiple_of)
        if size == len(words.weight):
            return words

        @torch.no_grad()
        def resized(old: Tensor) -> nn.Parameter:
            added = old.new_zeros(max(0, size - len(old)), *old.shape[1:])
            if mean_resizing:
                added += old.mean(0)
            elif old.dim() == 2:
                added.normal_(std=self.config.initializer_range)
            return nn.Parameter(torch.cat((old[:size], added)), old.requires_grad)

        tables = [words] if decoder is None else [words, decoder]
        new = {old: resized(old) for old in nn.ModuleList(tables).parameters()}
        for module in self.modules():  # so that tied parameters stay tied
            for name, old in list(module.named_parameters(recurse=False)):
                setattr(module, name, new.get(old, old))
        words.num_embeddings = self.config.vocab_size = size
        if decoder is not None:
            decoder.out_features = size
        return words

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self.base_model._checkpointing is not None

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """In training, layers keep only their input, and run again in the backward pass."""
        if offload:
            raise ValueError("offload is not supported; use torch.autograd.graph.save_on_cpu")
        if count("every_n_layers", every_n_layers) < 1:
            raise ValueError("every_n_layers must be at least 1, not 0")
        options = {"use_reentrant": False, **(gradient_checkpointing_kwargs or {})}
        self.base_model._checkpointing = Checkpointing(every_n_layers, options)

    def gradient_checkpointing_disable(self) -> None:
        self.base_model._checkpointing = None

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        """The newer name in transformers."""
        self.gradient_checkpointing_enable(activation_checkpointing_kwargs, **options)

    activation_checkpointing_disable = gradient_checkpointing_disable

    def enable_input_require_grads(self) -> None:
        """Reentrant checkpointing needs this to reach adapters behind frozen embeddings."""
        self.get_input_embeddings().register_forward_hook(_require_grad)

    @torch.no_grad()
    def _initialize(self, *parts: nn.Module) -> None:
        for module in nn.ModuleList(parts).modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.normal_(std=self.config.initializer_range)
            if isinstance(module, nn.Linear):
                module.bias.zero_()
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                module.weight[module.padding_idx] = 0


def _require_grad(module: nn.Module, inputs: Any, output: Tensor) -> None:
    output.requires_grad_()
