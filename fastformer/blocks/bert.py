"""BERT's layer under Hugging Face's names, which `ff.models` shares."""

from fastformer.blocks.spec import Attention, Block, Dropout, FeedForward, Step


def bert_block(
    head_size: str, attention_dropout: Dropout, scale: str | None = None, cross: bool = False
) -> Block:
    inputs = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
    attention = Attention(
        inputs, "attention.output.dense", head_size, attention_dropout, scale, cross
    )
    net = FeedForward("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense")
    return Block(
        (
            Step(attention, post="attention.output.LayerNorm", dropout="attention.output.dropout"),
            Step(net, post="output.LayerNorm", dropout="output.dropout"),
        )
    )
