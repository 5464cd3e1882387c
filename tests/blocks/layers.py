"""Small layers of every shape that the node serves, each with a call to it."""

from typing import Any, NamedTuple

import torch
from torch import nn

import fastformer as ff
from fastformer.blocks import leaves, spec
from fastformer.blocks.composed import Context, Rotation
from fastformer.blocks.layout import Layout
from fastformer.blocks.run import run
from fastformer.models.bert import encoder
from fastformer.models.transformer import layers

WIDTH, HEADS, WIDE = 32, 2, 48
LENGTHS, MEMORY_LENGTHS = (5, 2, 4), (3, 6, 1)


class Case(NamedTuple):
    layer: nn.Module
    inputs: list[torch.Tensor]  # those that take a gradient
    call: Any  # of the layer and the inputs


def real(target, lengths):
    return target.tensor(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])


def torch_encoder(target, dropout, norm_first=False, **options):
    layer = ff.nn.TransformerEncoderLayer(
        WIDTH, HEADS, WIDE, dropout, norm_first=norm_first, **options
    )
    padding, shape = ~real(target, LENGTHS), (3, 5) if options.get("batch_first") else (5, 3)
    return Case(layer, [target.randn(*shape, WIDTH)], lambda m, x: m(x, None, padding))


def torch_decoder(target, dropout, norm_first=False):
    layer = ff.nn.TransformerDecoderLayer(
        WIDTH, HEADS, WIDE, dropout, "gelu", norm_first=norm_first
    )
    future = target.tensor(torch.ones(5, 5, dtype=torch.bool).triu(1))
    inputs = [target.randn(5, 3, WIDTH), target.randn(6, 3, WIDTH), target.randn(5, 6)]
    return Case(
        layer, inputs, lambda m, x, memory, bias: m(x, memory, future, bias, tgt_is_causal=True)
    )


def bert(target, dropout, selected=False):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": WIDE}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    layer = encoder.Layer(ff.models.BertConfig(**sizes, **rates))
    layout = Layout.packed(real(target, LENGTHS))
    selection = encoder.Selection.of_first_tokens(layout) if selected else None
    return Case(layer, [target.randn(sum(LENGTHS), WIDTH)], lambda m, x: m(x, layout, selection))


def translator(target, dropout):
    """Pre-norm: it takes and gives the normalised tokens beside the stream."""
    rates = {"dropout": dropout, "activation_dropout": dropout}
    config = ff.models.TransformerConfig(
        d_model=WIDTH, nhead=HEADS, dim_feedforward=WIDE, norm_first=True, **rates
    )
    queries, keys = (Layout.packed(real(target, each)) for each in (LENGTHS, MEMORY_LENGTHS))

    def call(layer, x, stream, memory):
        context = Context(queries._replace(causal=True), memory, keys, dropout)
        return torch.cat(layer(x, stream, context))

    inputs = [target.randn(sum(each), WIDTH) for each in (LENGTHS, LENGTHS, MEMORY_LENGTHS)]
    return Case(layers.Layer(config, is_decoder=True), inputs, call)


class OffsetNorm(nn.RMSNorm):
    def forward(self, x):
        return nn.functional.rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)


leaves.NORMS[OffsetNorm] = leaves.NormKind(False, "eps", 1.0)


class Modern(nn.Module):
    """Four query heads of 16 share two key heads, so attention is wider than the layer."""

    def __init__(self, dropout, one_weight, head_norms, sandwich, rotary="halves"):
        super().__init__()
        widths = {"qkv": 128} if one_weight else {"q": 64, "k": 32, "v": 32}
        wide = {"gate_up": 2 * WIDE} if one_weight else {"gate": WIDE, "up": WIDE}
        for name, outputs in (widths | wide).items():
            self.add_module(name, nn.Linear(WIDTH, outputs, bias=name in widths))
        self.o, self.down = nn.Linear(64, WIDTH), nn.Linear(WIDE, WIDTH, bias=False)
        norms = dict.fromkeys(["pre1", "pre2", *["inner1", "inner2"] * sandwich], WIDTH)
        for name, width in (norms | dict.fromkeys(["q_norm", "k_norm"] * head_norms, 16)).items():
            self.add_module(name, (OffsetNorm if sandwich else nn.RMSNorm)(width, 1e-5))
        self.size, self.cap, self.act = 16, 2.0 if sandwich else None, nn.SiLU()
        self.drop = nn.Dropout(dropout)
        norms = ("q_norm", "k_norm") if head_norms else None
        options = {"head_norms": norms, "rotary": rotary, "softcap": "cap"}
        attention = spec.Attention(tuple(widths), "o", "size", **options)
        gated = spec.GatedFeedForward(tuple(wide), "act", "down", "drop")
        self.block = spec.Block(
            tuple(
                spec.Step(body, f"pre{i}", None, "drop", f"inner{i}" if sandwich else None)
                for i, body in enumerate((attention, gated), 1)
            )
        )


def modern(target, dropout, *options, pairs=8, packed=False):
    layout = Layout.packed(real(target, LENGTHS)) if packed else Layout(3, 5)
    shape = (1, sum(LENGTHS)) if packed else (3, 5)
    angles = target.randn(1, shape[1], 2 * pairs, grad=False)
    context = Context(
        layout._replace(causal=True, window=(2, 0) if packed else None),
        rotation=Rotation(angles.cos(), angles.sin(), pairs),
    )

    def call(layer, x, *table):
        return run(layer.block, layer, x, context._replace(relative_bias=(*table, None)[0]))

    inputs = [target.randn(*shape, WIDTH), *[target.randn(4, 5)] * (pairs < 8)]
    return Case(Modern(dropout, *options), inputs, call)


CASES = {
    "post-norm": torch_encoder,
    "pre-norm": lambda *a: torch_encoder(*a, True, batch_first=True, activation="gelu", bias=False),
    "decoder": torch_decoder,
    "pre-norm-decoder": lambda *a: torch_decoder(*a, True),
    "bert": bert,
    "selected": lambda *a: bert(*a, True),
    "closing-norm": translator,
    "llama": lambda *a: modern(*a, False, False, False),
    "gemma": lambda *a: modern(*a, False, True, True, packed=True),
    "joined": lambda *a: modern(*a, True, False, False, "interleaved", pairs=4),
    "joined-with-head-norms": lambda *a: modern(*a, True, True, False),
}


def build(name, target, dropout=0.2):
    torch.manual_seed(0)
    case = CASES[name](target, dropout)
    with torch.no_grad():  # zero biases and unit norms would hide a mix-up between them
        for parameter in case.layer.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    case.layer.to(target.device)
    return case


def count_nodes(tensor, name="_LayerBackward"):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(type(node).__name__ == name for node in seen)
