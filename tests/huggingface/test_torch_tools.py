import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fastformer as ff
from tests.exported import exported
from tests.huggingface.models import VOCABULARY, build, masked_batch
from tests.nn.twins import accelerated, assert_near, assert_same_gradients, real_tokens

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        decoder = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=ids, attention_mask=mask, **decoder)[0]


def inputs(lengths):
    real = real_tokens("right", lengths)
    return torch.randint(3, VOCABULARY, real.shape) * real, real.long()


@pytest.mark.parametrize(
    ("kind", "head", "how"),
    [
        *[("bert", "ForMaskedLM", how) for how in ("trace", "onnx by tracing", "onnx by dynamo")],
        *[("gpt2", "ForCausalLM", how) for how in ("trace", "onnx by tracing")],
        ("distilbert", "ForMaskedLM", "onnx by tracing"),
        ("llama", "ForCausalLM", "torch.export"),
        ("gemma2", "ForCausalLM", "onnx by tracing"),
        ("bart", "ForSeq2SeqLM", "trace"),
    ],
)
def test_the_graph_serves_another_shape(kind, head, how):
    layers = {} if kind in ("gemma2", "bart") else {"num_hidden_layers": 1}
    stock = FirstOutput(build(kind, head, use_cache=False, **layers)).eval()
    fused = accelerated(stock, skip_padding=True, skip_logits=True)
    graph = exported(fused, inputs((7, 3, 5)), [(0, 1)] * 2, how)
    ids, mask = inputs((4, 11, 9, 2))
    assert_near(graph(ids, mask)[mask.bool()], stock(ids, mask)[mask.bool()])
    with ff.trace() as calls:
        fused(ids, mask)
    assert any(call.backend not in ("reference", "sdpa") for call in calls)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kind", "head"), [("bert", "ForMaskedLM"), ("llama", "ForCausalLM")])
class TestTorchsSwitches:
    def test_second_derivatives_under_the_math_kernel(self, kind, head, attention):
        stock, batch = build(kind, head, attention), masked_batch()
        fused = accelerated(stock, skip_logits=True)
        with sdpa_kernel(SDPBackend.MATH):
            for model in (fused, stock):
                grads = torch.autograd.grad(
                    model(**batch).loss, model.parameters(), create_graph=True
                )
                sum(grad.square().sum() for grad in grads).backward()
        assert_same_gradients(fused, stock, 1e-4)

    def test_flops_are_counted_as_for_the_stock_model(self, kind, head, attention):
        stock, batch, counts = build(kind, head, attention), masked_batch(), []
        for model in (accelerated(stock), stock):
            with FlopCounterMode(display=False) as counter:
                model(**batch).loss.backward()
            counts.append(counter.get_total_flops())
        assert counts[0] == counts[1] > 0
