"""Tiny models and batches, and the loop that a `TrainingStep` stands for."""

import copy

import torch

import fastformer as ff
from tests.models import berts

IGNORED = -100


def bert(kind="BertForSequenceClassification", dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 32}
    return berts.build(kind, **sizes, **rates).train()


def translator():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "nhead": 2, "dim_feedforward": 48, "dropout": 0.0, "vocab_size": 24}
    config = ff.models.TransformerConfig(**sizes, num_encoder_layers=1, num_decoder_layers=1)
    return ff.models.Transformer(config)


def tokens(lengths):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    generator = torch.Generator().manual_seed(sum(lengths))
    return torch.randint(3, 24, real.shape, generator=generator) * real, real


def batch(lengths, labels="rows"):
    """A label for each of the "rows", for all "tokens" or "some", or for a "target" of its own."""
    ids, real = tokens(lengths)
    target, in_target = tokens([length % 5 + 1 for length in lengths])
    labels = {
        "rows": ids[:, 0] % 2,
        "tags": (ids % 2).where(real, IGNORED),
        "tokens": ids.where(real, IGNORED),
        "some": ids.where(real & (ids % 3 == 0), IGNORED),
        "target": target.where(in_target, IGNORED),
    }[labels]
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


def sgd(model):
    """Adam would blow up the rounding of gradients that are zero in theory."""
    return torch.optim.SGD(model.parameters(), lr=0.05)


def plain_loop(model, batches, dtype=None, make_optimizer=sgd):
    """Trains a copy, and gives that and its losses."""
    model, losses = copy.deepcopy(model), []
    optimizer, device = make_optimizer(model), next(model.parameters()).device
    scaler = torch.amp.GradScaler(device.type, 256, enabled=dtype == torch.float16)
    for inputs in batches:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            output = model(**{name: tensor.to(device) for name, tensor in inputs.items()})
        loss = getattr(output, "loss", output)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.detach().float())
    return model, torch.stack(losses)


def step_of(model, dtype=None, make_optimizer=sgd):
    step = ff.TrainingStep(model, make_optimizer(model), dtype)
    if dtype == torch.float16:
        step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 256.0})
    return step


def assert_trains_as_the_loop(model, batches, dtype=None, make_optimizer=sgd, tolerance=1e-4):
    torch.manual_seed(1)
    twin, expected = plain_loop(model, batches, dtype, make_optimizer)
    torch.manual_seed(1)
    step = step_of(model, dtype, make_optimizer)
    losses = torch.stack([step(**inputs).float() for inputs in batches])
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance
    )
    assert all(parameter.grad is None for parameter in model.parameters())
    return step
