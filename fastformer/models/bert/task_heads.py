"""BERT with the heads of fine-tuning."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.backends.tuples import replaced
from fastformer.models.bert.config import BertConfig
from fastformer.models.bert.encoder import Inputs, Selection
from fastformer.models.bert.model import IGNORED, BertModel, BertOutput, result
from fastformer.models.bert.pretrained import Pretrained


class Classifier(Pretrained):
    def __init__(self, config: BertConfig, add_pooling_layer: bool, outputs: int = 0) -> None:
        super().__init__(config)
        rate = config.classifier_dropout
        self.bert = BertModel(config, add_pooling_layer)
        self.dropout = nn.Dropout(config.hidden_dropout_prob if rate is None else rate)
        self.classifier = nn.Linear(config.hidden_size, outputs or config.num_labels)
        self._initialize(self.classifier)

    def _score_rows(self, inputs: Inputs, *outputs: bool) -> tuple[Tensor, dict[str, Any]]:
        """The last layer runs at [CLS] alone, unless its other outputs are asked for."""
        layout = inputs.layout()
        x, states = self.bert._encode(inputs, layout, Selection.of_first_tokens(layout), *outputs)
        return self.classifier(self.dropout(self.bert._pool(x))), states


class BertForSequenceClassification(Classifier):
    """A class for each row; with one label, a regression; with float labels, several classes."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, add_pooling_layer=True)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_dict: bool | None = None,
    ) -> BertOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        logits, states = self._score_rows(inputs, output_hidden_states, output_attentions)
        loss = None if labels is None else self._loss(logits, labels)
        return result(return_dict, states, loss=loss, logits=logits)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        problem = self.config.problem_type
        if problem == "regression" or (problem is None and self.config.num_labels == 1):
            return F.mse_loss(logits.float(), labels.reshape(logits.shape).float())
        if problem == "multi_label_classification" or (not problem and labels.is_floating_point()):
            return F.binary_cross_entropy_with_logits(logits, labels)
        return F.cross_entropy(logits, labels.flatten())


class BertForMultipleChoice(Classifier):
    """Inputs are [batch, choices, length], and a label is the number of the right choice."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, add_pooling_layer=True, outputs=1)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_dict: bool | None = None,
    ) -> BertOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        shape = inputs.shape(("batch", "choices", "length"))
        if position_ids is not None:
            inputs = replaced(inputs, position_ids=position_ids.expand(shape))
        rows = Inputs(*[tensor if tensor is None else tensor.flatten(0, 1) for tensor in inputs])
        scores, states = self._score_rows(rows, output_hidden_states, output_attentions)
        logits = scores.view(shape[:2])
        loss = None if labels is None else F.cross_entropy(logits, labels)
        return result(return_dict, states, loss=loss, logits=logits)


class BertForTokenClassification(Classifier):
    """A class for each token."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, add_pooling_layer=False)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_dict: bool | None = None,
    ) -> BertOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        layout = inputs.layout(labels)
        x, states = self.bert._encode(inputs, layout, None, output_hidden_states, output_attentions)
        logits = self.classifier(self.dropout(x))
        loss = None if labels is None else F.cross_entropy(logits, layout.pack(labels, IGNORED))
        return result(return_dict, states, loss=loss, logits=layout.unpack(logits))


class BertForQuestionAnswering(Pretrained):
    """Scores each token as an answer's first and last. Padding gets the lowest score there is."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        if config.num_labels != 2:  # a classifier's, by which transformers would size this head
            self.config = replace(config, num_labels=2, id2label={})
        self.bert = BertModel(self.config, add_pooling_layer=False)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self._initialize(self.qa_outputs)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_dict: bool | None = None,
    ) -> BertOutput:
        """A position in the padding, or past it, does not count."""
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        if (start_positions is None) != (end_positions is None):
            raise ValueError("start_positions and end_positions go together")
        layout = inputs.layout()
        x, states = self.bert._encode(inputs, layout, None, output_hidden_states, output_attentions)
        real, scores = layout.slots()[0], layout.unpack(self.qa_outputs(x))
        start, end = (each.where(real, torch.finfo(each.dtype).min) for each in scores.unbind(2))
        loss = None
        if start_positions is not None and end_positions is not None:
            loss = (
                _position_loss("start_positions", start, start_positions, real)
                + _position_loss("end_positions", end, end_positions, real)
            ) / 2
        return result(return_dict, states, loss=loss, start_logits=start, end_logits=end)


def _position_loss(name: str, logits: Tensor, positions: Tensor, real: Tensor) -> Tensor:
    if positions.numel() != len(real):
        raise ValueError(f"{name} must be [{len(real)}], not {list(positions.shape)}")
    positions = positions.reshape(-1, 1).long().clamp(0, real.shape[1])
    counts = F.pad(real, (0, 1)).gather(1, positions)
    return F.cross_entropy(logits.float(), positions.where(counts, IGNORED)[:, 0])
