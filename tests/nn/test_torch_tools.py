"""torch's exporters, switches and counters, which know only torch's own ops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fastformer as ff
from tests.exported import exported
from tests.nn.test_accelerate import WIDTH, Tagger, tag
from tests.nn.twins import accelerated, assert_near, assert_same_gradients, randomized, real_tokens

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Translator(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.body = nn.Transformer(WIDTH, 4, 1, 1, 48, 0.0, **options)

    def forward(self, source, target, real):
        length = target.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        masks = {"src_key_padding_mask": ~real, "memory_key_padding_mask": ~real}
        if not self.body.batch_first:
            source, target = source.transpose(0, 1), target.transpose(0, 1)
        return self.body(source, target, tgt_mask=future, tgt_is_causal=True, **masks)


class Weighing(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, source, target, real):
        out, weights = self.attention(target, source, source, ~real)
        return out + weights @ source


class Functions(nn.Module):
    """Each public function, with the options that torch's attention lacks."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, source, target, real):
        slopes, weights = torch.tensor([0.5, 0.1, 0.2, 0.3]), (self.first.weight, self.first.bias)
        options = {"causal": True, "window": (3, None), "alibi_slopes": slopes, "softcap": 2.0}
        query, key = (t.reshape(t.shape[0], -1, 4, 8).transpose(1, 2) for t in (target, source))
        x = ff.attention(query, key[:, :2], key[:, 2:], mask=real[:, None, None], **options)
        x = ff.scaled_dot_product_attention(x, x, x, is_causal=True)
        offsets = F.pad(real.long().sum(1).cumsum(0), (1, 0))
        tokens, keys = x.transpose(1, 2).reshape(-1, 4, 8), source.reshape(-1, 4, 8)
        x = ff.packed_attention(tokens, keys, keys, offsets // 2 + 1, offsets, **options).flatten(1)
        x = ff.add_layer_norm(ff.feed_forward(x, *weights, *weights), x, *self.norm.parameters())
        labels = torch.ones_like(x[:, 0], dtype=torch.int64)
        return x + ff.linear_cross_entropy(x, weights[0], labels, softcap=3.0)


MODELS = {
    "batch first": lambda: Translator(batch_first=True, activation="gelu"),
    "time first": lambda: Translator(norm_first=True),
    "weights": Weighing,
    "functions": Functions,
}


def inputs(lengths, target_length):
    real = real_tokens("right", lengths)
    return torch.randn(*real.shape, WIDTH), torch.randn(len(real), target_length, WIDTH), real


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *[(name, how) for name in MODELS for how in ("trace", "onnx by tracing")],
        ("functions", "onnx by dynamo"),
        ("time first", "torch.export"),
    ],
)
def test_an_exported_graph_serves_another_shape(name, how):
    stock = randomized(MODELS[name]()).eval()
    fused = stock if name == "functions" else accelerated(stock, skip_padding=name != "weights")
    graph = exported(fused, inputs((7, 3, 5), 6), [(0, 1)] * 3, how)
    others = inputs((4, 11, 9, 2), 8)
    assert_near(graph(*others), stock(*others))


def test_scripting_takes_the_stock_modules():
    stock = randomized(Tagger())
    with pytest.warns(UserWarning, match="undoes accelerate"):
        scripted = torch.jit.script(accelerated(stock, skip_padding=True))
    assert_near(tag(scripted), tag(stock))


def test_fx_calls_our_modules_as_it_calls_torchs():
    stock = randomized(Tagger())
    graphs = [torch.fx.symbolic_trace(m) for m in (accelerated(stock, skip_padding=True), stock)]
    assert graphs[0].code == graphs[1].code
    with ff.trace() as calls:
        assert_near(*map(tag, graphs))
    assert calls


@pytest.mark.parametrize("skip_padding", [False, True])
def test_second_derivatives_under_the_math_kernel(skip_padding):
    stock = randomized(Tagger())
    fused = accelerated(stock, skip_padding=skip_padding)
    tag(fused)  # whose plans must not serve the next call
    with sdpa_kernel(SDPBackend.MATH), ff.trace() as calls:
        for model in (fused, stock):
            loss = tag(model).sin().sum()
            gradients = torch.autograd.grad(loss, model.parameters(), create_graph=True)
            sum(gradient.square().sum() for gradient in gradients).backward()
    assert_same_gradients(fused, stock, 1e-4)
    assert {call.reason for call in calls} == {"torch's fused attention is switched off"}
    with ff.trace() as calls:
        tag(fused)
    assert {call.backend for call in calls} == {"cpu"}


def test_a_named_back_end_overrules_the_switch():
    with sdpa_kernel(SDPBackend.MATH), ff.use_backend("cpu"), ff.trace() as calls:
        tag(accelerated(Tagger()))
    assert {call.backend for call in calls} == {"cpu"}


@pytest.mark.parametrize("name", ["time first", "weights"])
def test_flops_are_counted_as_for_the_stock_model(name):
    stock, example, counts = MODELS[name](), inputs((7, 3, 5), 6), []
    for model in (accelerated(stock), stock):
        with FlopCounterMode(display=False) as counter:
            model(*example).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
