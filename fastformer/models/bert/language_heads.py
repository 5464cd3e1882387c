"""BERT with the heads of pre-training."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastformer.blocks import leaves
from fastformer.models.bert import checkpoint
from fastformer.models.bert.config import ACTIVATIONS, BertConfig
from fastformer.models.bert.encoder import Inputs, Selection, group, layer_norm, starts
from fastformer.models.bert.model import IGNORED, BertModel, BertOutput, result
from fastformer.models.bert.pretrained import Pretrained
from fastformer.ops.cross_entropy import linear_cross_entropy


class LanguageModel(Pretrained):
    """In training with `labels`, only labelled tokens reach the head, and give no logits."""

    def __init__(self, config: BertConfig, next_sentence: bool) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.bert = BertModel(config, add_pooling_layer=next_sentence)
        transform = group(
            dense=nn.Linear(width, width),
            transform_act_fn=ACTIVATIONS[config.hidden_act](),
            LayerNorm=layer_norm(config),
        )
        predictions = group(transform=transform, decoder=nn.Linear(width, config.vocab_size))
        self.cls = group(predictions=predictions)
        if next_sentence:
            self.cls.seq_relationship = nn.Linear(width, 2)
        self._initialize(self.cls)
        predictions.bias = predictions.decoder.bias  # the name that checkpoints give it
        if config.tie_word_embeddings:
            predictions.decoder.weight = self.bert.embeddings.word_embeddings.weight

    def get_output_embeddings(self) -> nn.Linear:
        return self.cls.predictions.decoder

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """Tied entries are copies: Trainer gives this to safetensors, which refuses aliases."""
        state = super().state_dict(*args, **options)
        if not args and not options:
            tied = checkpoint.TIED[not self.config.tie_word_embeddings :]
            state.update({name: state[name].clone() for name in tied if name in state})
        return state

    def _predict(
        self, inputs: Inputs, labels: Tensor | None, *outputs: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor, dict[str, Any]]:
        """The loss, the logits, each row's first token, and the padded states."""
        layout = inputs.layout(labels)
        targets = None if labels is None else layout.pack(labels, IGNORED)
        selection, firsts = None, starts(layout)
        if targets is not None and self.training:
            selection = Selection.of(
                layout, (targets != IGNORED).index_fill(0, firsts.long(), True)
            )
            targets, firsts = targets[selection.rows], starts(selection.layout)
        x, states = self.bert._encode(inputs, layout, selection, *outputs)
        first_tokens = x[firsts]

        transform, decoder = self.cls.predictions.transform, self.cls.predictions.decoder
        x = transform.LayerNorm(transform.transform_act_fn(leaves.project(x, transform.dense)))
        if targets is not None and selection and leaves.is_plain_linear(decoder):
            fused = linear_cross_entropy(x, decoder.weight, targets, linear_bias=decoder.bias)
            return fused, None, first_tokens, states
        logits = leaves.project(x, decoder)
        loss = None if targets is None else F.cross_entropy(logits, targets)
        return loss, None if selection else layout.unpack(logits), first_tokens, states


class BertForMaskedLM(LanguageModel):
    """Predicts the tokens that `labels` gives."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, next_sentence=False)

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
        loss, logits, _, states = self._predict(
            inputs, labels, output_hidden_states, output_attentions
        )
        return result(return_dict, states, loss=loss, logits=logits)


class BertForPreTraining(LanguageModel):
    """Masked-LM and next-sentence heads. The loss is the sum of those whose labels are given."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, next_sentence=True)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_dict: bool | None = None,
    ) -> BertOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        loss, logits, first_tokens, states = self._predict(
            inputs, labels, output_hidden_states, output_attentions
        )
        order = self.cls.seq_relationship(self.bert._pool(first_tokens))
        if next_sentence_label is not None:
            order_loss = F.cross_entropy(order, next_sentence_label.flatten())
            loss = order_loss if loss is None else loss + order_loss
        return result(
            return_dict, states, loss=loss, prediction_logits=logits, seq_relationship_logits=order
        )
