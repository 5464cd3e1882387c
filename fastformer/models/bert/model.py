"""BERT and its heads. Arguments, results and checkpoints follow Hugging Face's classes."""

import os
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.blocks.layout import Layout
from fastformer.models.bert import checkpoint
from fastformer.models.bert.config import ACTIVATIONS, BertConfig
from fastformer.models.bert.encoder import (
    Embeddings,
    Layer,
    Selection,
    check_per_token,
    find_tokens,
    group,
    layer_norm,
    starts,
)
from fastformer.models.output import Output
from fastformer.ops.cross_entropy import linear_cross_entropy

IGNORED = -100  # a label that does not count
Model = TypeVar("Model", bound="Pretrained")


class BertOutput(Output):
    loss: Tensor
    logits: Tensor
    prediction_logits: Tensor
    seq_relationship_logits: Tensor
    last_hidden_state: Tensor
    pooler_output: Tensor
    hidden_states: tuple[Tensor, ...]


class Pretrained(nn.Module):
    """What the four models share: their initial weights, loading and saving."""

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

    @torch.no_grad()
    def _initialize(self, *parts: nn.Module) -> None:
        for module in nn.ModuleList(parts).modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.normal_(std=self.config.initializer_range)
            if isinstance(module, nn.Linear):
                module.bias.zero_()
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                module.weight[module.padding_idx] = 0


class BertModel(Pretrained):
    """The encoder. Padded positions cost nothing, and are zero in its results."""

    def __init__(self, config: BertConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embeddings = Embeddings(config)
        layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.encoder = group(layer=layers)
        self.pooler = group(dense=nn.Linear(width, width)) if add_pooling_layer else None
        self._initialize(self)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        output_hidden_states: bool = False,
    ) -> BertOutput:
        layout = find_tokens(input_ids, attention_mask)
        x, states = self._encode(input_ids, token_type_ids, layout, None, output_hidden_states)
        pooled = self._pool(x[starts(layout)]) if self.pooler else None
        return BertOutput.of(
            last_hidden_state=states["last_hidden_state"],
            pooler_output=pooled,
            hidden_states=states["hidden_states"],
        )

    def _encode(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None,
        layout: Layout,
        selection: Selection | None,
        output_hidden_states: bool,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The last layer's packed tokens, or those selected, and the padded states there are."""
        *layers, last = self.encoder.layer
        x = self.embeddings(input_ids, token_type_ids, layout)
        hidden_states = []
        for layer in layers:
            hidden_states += [layout.unpack(x)] if output_hidden_states else []
            x = layer(x, layout)
        if selection and not output_hidden_states:
            return last(x, layout, selection), {}

        hidden_states += [layout.unpack(x)] if output_hidden_states else []
        x = last(x, layout)
        padded = layout.unpack(x)
        every_layer = (*hidden_states, padded) if output_hidden_states else None
        states = {"last_hidden_state": padded, "hidden_states": every_layer}
        return x[selection.rows] if selection else x, states

    def _pool(self, first_tokens: Tensor) -> Tensor:
        assert self.pooler is not None
        return leaves.project(first_tokens, self.pooler.dense).tanh()


class BertForPreTraining(Pretrained):
    """Masked-LM and next-sentence heads. The loss is the sum of those whose labels are given."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.bert = BertModel(config)
        transform = group(
            dense=nn.Linear(width, width),
            transform_act_fn=ACTIVATIONS[config.hidden_act](),
            LayerNorm=layer_norm(config),
        )
        predictions = group(transform=transform, decoder=nn.Linear(width, config.vocab_size))
        self.cls = group(predictions=predictions, seq_relationship=nn.Linear(width, 2))
        self._initialize(self.cls)
        predictions.bias = predictions.decoder.bias  # the name that checkpoints give it
        if config.tie_word_embeddings:
            predictions.decoder.weight = self.bert.embeddings.word_embeddings.weight

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> BertOutput:
        """In training with `labels`, only labelled tokens reach the head, and give no logits."""
        layout = find_tokens(input_ids, attention_mask)
        check_per_token("labels", labels, input_ids)
        targets = None if labels is None else layout.pack(labels)
        selection, firsts = None, starts(layout)
        if targets is not None and self.training:
            selection = Selection.of(
                layout, (targets != IGNORED).index_fill(0, firsts.long(), True)
            )
            targets, firsts = targets[selection.rows], starts(selection.layout)
        x, states = self.bert._encode(
            input_ids, token_type_ids, layout, selection, output_hidden_states
        )
        order = self.cls.seq_relationship(self.bert._pool(x[firsts]))

        transform, decoder = self.cls.predictions.transform, self.cls.predictions.decoder
        x = transform.LayerNorm(transform.transform_act_fn(leaves.project(x, transform.dense)))
        logits, losses = None, []
        if targets is not None and selection and leaves.is_plain_linear(decoder):
            losses.append(
                linear_cross_entropy(x, decoder.weight, targets, linear_bias=decoder.bias)
            )
        else:
            logits = leaves.project(x, decoder)
            losses += [] if targets is None else [F.cross_entropy(logits, targets)]
        if next_sentence_label is not None:
            losses.append(F.cross_entropy(order, next_sentence_label.flatten()))
        return BertOutput.of(
            loss=sum(losses) if losses else None,
            prediction_logits=None if logits is None or selection else layout.unpack(logits),
            seq_relationship_logits=order,
            **states,
        )


class Classifier(Pretrained):
    def __init__(self, config: BertConfig, add_pooling_layer: bool) -> None:
        super().__init__(config)
        rate = config.classifier_dropout
        self.bert = BertModel(config, add_pooling_layer)
        self.dropout = nn.Dropout(config.hidden_dropout_prob if rate is None else rate)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self._initialize(self.classifier)


class BertForSequenceClassification(Classifier):
    """A class for each row; with one label, a regression; with float labels, several classes."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, add_pooling_layer=True)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> BertOutput:
        """The last layer runs at [CLS] alone, unless `output_hidden_states` asks for all of it."""
        layout = find_tokens(input_ids, attention_mask)
        selection = Selection.of_first_tokens(layout)
        x, states = self.bert._encode(
            input_ids, token_type_ids, layout, selection, output_hidden_states
        )
        logits = self.classifier(self.dropout(self.bert._pool(x)))
        loss = None if labels is None else self._loss(logits, labels)
        return BertOutput.of(loss=loss, logits=logits, **states)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        problem = self.config.problem_type
        if problem == "regression" or (problem is None and self.config.num_labels == 1):
            return F.mse_loss(logits.float(), labels.reshape(logits.shape).float())
        if problem == "multi_label_classification" or (not problem and labels.is_floating_point()):
            return F.binary_cross_entropy_with_logits(logits, labels)
        return F.cross_entropy(logits, labels.flatten())


class BertForTokenClassification(Classifier):
    """A class for each token."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, add_pooling_layer=False)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> BertOutput:
        layout = find_tokens(input_ids, attention_mask)
        check_per_token("labels", labels, input_ids)
        x, states = self.bert._encode(input_ids, token_type_ids, layout, None, output_hidden_states)
        logits = self.classifier(self.dropout(x))
        loss = None if labels is None else F.cross_entropy(logits, layout.pack(labels))
        return BertOutput.of(loss=loss, logits=layout.unpack(logits), **states)
