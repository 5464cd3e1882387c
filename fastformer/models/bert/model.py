"""BERT without a head. Arguments, results and checkpoints follow Hugging Face's classes."""

from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastformer.blocks import leaves
from fastformer.blocks.layout import Layout
from fastformer.models.bert.config import BertConfig
from fastformer.models.bert.encoder import Embeddings, Inputs, Layer, Selection, group, starts
from fastformer.models.bert.pretrained import Pretrained
from fastformer.models.output import Output

IGNORED = -100  # a label that does not count


class BertOutput(Output):
    loss: Tensor
    logits: Tensor
    prediction_logits: Tensor
    seq_relationship_logits: Tensor
    start_logits: Tensor
    end_logits: Tensor
    last_hidden_state: Tensor
    pooler_output: Tensor
    hidden_states: tuple[Tensor, ...]
    attentions: tuple[Tensor, ...]


def result(return_dict: bool | None, states: dict[str, Any], **own: Any) -> Any:
    """A tuple holds just what Hugging Face's does, since it is read by position."""
    if return_dict is False:
        lists = {name: states.get(name) for name in ("hidden_states", "attentions")}
        return BertOutput.of(**own, **lists)[:]
    return BertOutput.of(**own | states)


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
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_dict: bool | None = None,
    ) -> BertOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        layout = inputs.layout()
        x, states = self._encode(inputs, layout, None, output_hidden_states, output_attentions)
        pooled = self._pool(x[starts(layout)]) if self.pooler else None
        last = states["last_hidden_state"]
        return result(return_dict, states, last_hidden_state=last, pooler_output=pooled)

    def _encode(
        self,
        inputs: Inputs,
        layout: Layout,
        selection: Selection | None,
        output_hidden_states: bool,
        output_attentions: bool,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The last layer's packed tokens, or those selected, and the padded states there are."""
        last = len(self.encoder.layer) - 1
        x, hidden_states = self.embeddings(inputs, layout), []
        weights: list[Tensor] | None = [] if output_attentions else None
        for index in range(last + 1):
            if index == last and selection and not (output_hidden_states or output_attentions):
                return self._run_layer(index, x, layout, selection, None), {}
            hidden_states += [layout.unpack(x)] if output_hidden_states else []
            x = self._run_layer(index, x, layout, None, weights)
        padded = layout.unpack(x)
        states = {
            "last_hidden_state": padded,
            "hidden_states": (*hidden_states, padded) if output_hidden_states else None,
            "attentions": None if weights is None else tuple(weights),
        }
        return x[selection.rows] if selection else x, states

    def _run_layer(
        self,
        index: int,
        x: Tensor,
        layout: Layout,
        selection: Selection | None,
        weights: list[Tensor] | None,
    ) -> Tensor:
        layer, saving = self.encoder.layer[index], self._checkpointing
        if saving and self.training and weights is None and index % saving.every == 0:
            return checkpoint(layer, x, layout, selection, **saving.options)
        return layer(x, layout, selection, weights)

    def _pool(self, first_tokens: Tensor) -> Tensor:
        assert self.pooler is not None
        return leaves.project(first_tokens, self.pooler.dense).tanh()
