"""A small BERT trains through an emulated P100 or T4 as the stock model does."""

from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fastformer as ff
from fastformer.backends.cuda import emulator
from tests.blocks.layers import count_nodes
from tests.huggingface import models

pytestmark = pytest.mark.usefixtures("emulate")
# Reading a value on the host, and the ops whose result's size depends on values.
WAITING_OPS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addmm_", "mv", "addmv")


def bert(head, dropout=0.0, **sizes):
    return models.build(
        "bert", head, dropout=dropout, hidden_size=128, num_attention_heads=2, **sizes
    )


def batch(head):
    torch.manual_seed(1)
    real = torch.arange(80) < torch.tensor([[80], [9], [67], [33]])
    ids = torch.randint(3, models.VOCABULARY, real.shape) * real
    masked = ids.where(real & (torch.rand(real.shape) < 0.3), -100)
    labels = masked if head == "ForMaskedLM" else torch.tensor([0, 1, 1, 0])
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def train(model, inputs, nodes):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(20):
        loss = model(**inputs).loss
        assert count_nodes(loss) == nodes
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("head", "card"), [("ForSequenceClassification", 75), ("ForMaskedLM", 60)])
def test_the_losses_are_the_stock_models(emulate, head, card):
    emulate(card)
    expected = train(bert(head), batch(head), 0)
    model = ff.accelerate(bert(head), skip_padding=True, skip_logits=head == "ForMaskedLM")
    with ff.use_backend("cuda"), ff.trace() as calls:
        assert train(model, batch(head), 2) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < 0.95 * expected[0]
    assert {call.backend for call in calls} == {"cuda"}
    ops = {call.op for call in calls}
    assert {"packed_attention", "add_layer_norm", "feed_forward"} <= ops
    assert ("linear_cross_entropy" in ops) == (head == "ForMaskedLM")


def test_a_p100_trains_in_fp16_with_no_layers_product_left_to_torch(monkeypatch):
    head, steps, chains, launcher = "ForMaskedLM", 3, Counter(), emulator.launcher

    def counting(variant, architecture):
        launch = launcher(variant, architecture)

        def count(params, *grid):
            chains[variant.params.from_address(params).chain] += 1
            launch(params, *grid)

        return count if variant.name.startswith("matmul_half2") else launch

    def train(model, dtype):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05 / 256), []
        for _ in range(steps):
            with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
                losses.append(model(**batch(head)).loss)
            (256 * losses[-1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [loss.item() for loss in losses]

    monkeypatch.setattr(emulator, "launcher", counting)
    expected = train(bert(head, intermediate_size=512), torch.float32)
    model = ff.accelerate(bert(head, intermediate_size=512), skip_padding=True, skip_logits=True)
    model(**batch(head))  # the first call proves that packing is safe
    profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
    with ff.use_backend("cuda"), profiler:
        assert train(model, torch.float16) == pytest.approx(expected, rel=5e-3)
    assert expected[-1] < 0.9 * expected[0]
    # Three for each of a layer's four projections, and for the loss, whose few results take fp32.
    assert chains == {32: 2 * steps, 16: 2 * 11 * steps, 0: 3 * steps}
    # Torch is left with the three of the head's own `nn.Linear`, which is outside the layers.
    torchs = [
        e.input_shapes for e in profiler.events() if e.name.removeprefix("aten::") in PRODUCTS
    ]
    assert len(torchs) == 3 * steps, torchs


def test_the_launches_and_synchronisations_of_a_step(monkeypatch):
    head, launches, launcher = "ForSequenceClassification", Counter(), emulator.launcher

    def counting(variant, architecture):
        launch = launcher(variant, architecture)
        return lambda *arguments: launches.update([variant.op]) or launch(*arguments)

    monkeypatch.setattr(emulator, "launcher", counting)
    model, inputs = ff.accelerate(bert(head, dropout=0.1), skip_padding=True), batch(head)
    model(**inputs)  # the first call proves that packing is safe
    with ff.use_backend("cuda"), profile(activities=[ProfilerActivity.CPU]) as step:
        model(**inputs).loss.backward()
    waits = Counter(e.name for e in step.events() if e.name.removeprefix("aten::") in WAITING_OPS)
    # The emulator has CPU tensors, whose embeddings get our dropout: two more than on a card.
    assert launches == {"attention": 6, "add_layer_norm": 10 + 2, "feed_forward": 4}
    assert waits == {"aten::_local_scalar_dense": 1}
