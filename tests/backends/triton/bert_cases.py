"""Run by test_interpreted.py; on a card, by `pytest --backend triton` with this file's name."""

import pytest
import torch

import fastformer as ff
from tests.blocks.layers import count_nodes
from tests.huggingface import models


def losses_of_training(model, device, steps, nodes):
    torch.manual_seed(2)
    real = torch.arange(70) < torch.tensor([[70], [6], [31]])
    ids = torch.randint(3, models.VOCABULARY, real.shape) * real
    labels = ids.where(real & (torch.rand(real.shape) < 0.4), -100)
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(ids.to(device), real.to(device).long(), labels=labels.to(device)).loss
        assert count_nodes(loss) == nodes
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize(("skip", "steps"), [(False, 4), (True, 20)], ids=["padded", "packed"])
def test_the_losses_are_the_stock_models(backend, skip, steps):
    stock, model = (models.build("bert", "ForMaskedLM", num_attention_heads=2) for _ in range(2))
    expected = list(losses_of_training(stock, backend.device, steps, 0))
    assert expected[-1] < 0.95 * expected[0]
    ff.accelerate(model, skip_padding=skip, skip_logits=skip)
    with ff.trace() as calls:
        losses = list(losses_of_training(model, backend.device, steps, 2))
    assert losses == pytest.approx(expected, rel=1e-5)
    own_ops = ("packed_attention", "linear_cross_entropy") if skip else ("attention",)
    ops = ("add_layer_norm", "feed_forward", *own_ops)
    assert {(call.op, call.backend) for call in calls} == {(op, "triton") for op in ops}
