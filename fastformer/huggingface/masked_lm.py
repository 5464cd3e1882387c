"""Masked-LM models that, in training, go from hidden states to the loss without the logits."""

import functools
import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput
from transformers.models.bert import modeling_bert
from transformers.models.roberta.modeling_roberta import RobertaLMHead
from transformers.models.xlm_roberta.modeling_xlm_roberta import XLMRobertaLMHead
from transformers.utils import can_return_tuple

from fastformer.huggingface.bert import Part
from fastformer.nn.fusion import is_plain, is_plain_linear, project
from fastformer.ops.cross_entropy import linear_cross_entropy


class MaskedLM(Part):
    skip_logits = False
    _label_names: tuple[str, ...] = ("labels",)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The Trainer and peft read the stock signature, so each combined class gets its own."""
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, PreTrainedModel) or "forward" in vars(cls):
            return
        stock_forward = cls.forward
        names = list(inspect.signature(stock_forward).parameters)[1:-1]  # not self or **kwargs

        @functools.wraps(stock_forward)
        def forward(self: MaskedLM, *args: Any, **kwargs: Any) -> Any:
            # Equal lengths, because the compiler of torch 2.8 takes strict=False for True.
            positional = dict(zip(names[: len(args)], args, strict=True))
            inputs = positional | kwargs
            if (
                self.skip_logits
                and self.training
                and all(inputs.get(name) is not None for name in self._label_names)
                and is_plain_linear(self.get_output_embeddings())
                and self._has_plain_head()
            ):
                return self._forward_without_logits(**positional, **kwargs)
            return stock_forward(self, *args, **kwargs)

        cls.forward = forward

    @can_return_tuple
    def _forward_without_logits(self, labels: Tensor, **inputs: Any) -> Any:
        outputs = self.base_model(**inputs, return_dict=True)
        loss: Any = self._masked_loss(outputs[0], labels)
        return MaskedLMOutput(loss, None, outputs.hidden_states, outputs.attentions)

    def _masked_loss(self, hidden_states: Tensor, labels: Tensor) -> Tensor:
        rows, decoder = self._transform(hidden_states).flatten(0, -2), self.get_output_embeddings()
        if labels.numel() != rows.shape[0]:
            raise ValueError(
                f"labels must have shape {list(hidden_states.shape[:-1])} (one for each token), "
                f"not {list(labels.shape)}"
            )
        target = labels.to(rows.device).flatten()
        return linear_cross_entropy(rows, decoder.weight, target, linear_bias=decoder.bias)

    def _has_plain_head(self) -> bool:
        """Whether the modules that the fused loss does not call are stock and free of hooks."""
        raise NotImplementedError

    def _transform(self, hidden_states: Tensor) -> Tensor:
        """The head, up to its last projection."""
        raise NotImplementedError


class BertMaskedLM(MaskedLM):
    def _has_plain_head(self) -> bool:
        heads = modeling_bert.BertOnlyMLMHead, modeling_bert.BertPreTrainingHeads
        return is_plain(self.cls, *heads) and is_plain(
            self.cls.predictions, modeling_bert.BertLMPredictionHead
        )

    def _transform(self, hidden_states: Tensor) -> Tensor:
        return self.cls.predictions.transform(hidden_states)


class BertPreTraining(BertMaskedLM):
    _label_names = ("labels", "next_sentence_label")

    @can_return_tuple
    def _forward_without_logits(
        self, labels: Tensor, next_sentence_label: Tensor, **inputs: Any
    ) -> Any:
        outputs = self.bert(**inputs, return_dict=True)
        order = self.cls.seq_relationship(outputs.pooler_output)
        order_loss = F.cross_entropy(order.view(-1, 2), next_sentence_label.view(-1))
        loss: Any = self._masked_loss(outputs[0], labels) + order_loss
        return modeling_bert.BertForPreTrainingOutput(
            loss, None, order, outputs.hidden_states, outputs.attentions
        )


class RobertaMaskedLM(MaskedLM):
    def _has_plain_head(self) -> bool:
        return is_plain(self.lm_head, RobertaLMHead, XLMRobertaLMHead)

    def _transform(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head.layer_norm(F.gelu(project(hidden_states, self.lm_head.dense)))


class DistilBertMaskedLM(MaskedLM):
    def _has_plain_head(self) -> bool:
        loss = self.mlm_loss_fct
        if not is_plain(loss, nn.CrossEntropyLoss) or loss.weight is not None:
            return False
        return (loss.reduction, loss.ignore_index, loss.label_smoothing) == ("mean", -100, 0)

    def _transform(self, hidden_states: Tensor) -> Tensor:
        return self.vocab_layer_norm(self.activation(project(hidden_states, self.vocab_transform)))
