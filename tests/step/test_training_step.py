"""Eager steps, and the copies of the weights that they keep."""

import copy
import ctypes
from unittest import mock

import pytest
import torch
from torch.autograd.graph import increment_version
from torch.optim.swa_utils import AveragedModel

import fastformer as ff
from tests.step.models import assert_trains_as_the_loop, batch, bert, step_of

BATCHES = [batch(lengths) for lengths in ((5, 2, 7), (3, 9, 4, 1), (6, 6))]
HALF = torch.float16


def adamw(model):
    return ff.optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=1)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, HALF])
def test_it_is_the_plain_loop_bit_for_bit(dtype):
    assert_trains_as_the_loop(bert(dropout=0.1), BATCHES, dtype, adamw, tolerance=0)


@pytest.mark.parametrize("make_optimizer", [adamw, lambda m: torch.optim.Adam(m.parameters())])
def test_an_overflow_skips_the_step_and_halves_the_scale(make_optimizer):
    model = bert()
    step, before = step_of(model, HALF, make_optimizer), copy.deepcopy(model.state_dict())
    step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 2.0**40})
    assert step(**BATCHES[0]).isfinite()
    assert step.scaler.get_scale() == 2**39
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_optimizer_writes_the_copies_so_that_nothing_is_cast():
    model = bert("BertForPreTraining")
    step, inputs = step_of(model, HALF, adamw), batch((5, 2, 7), "some")
    inputs["next_sentence_label"] = torch.tensor([0, 1, 1])
    storages = {parameter.untyped_storage() for parameter in model.parameters()}

    def casts():
        with mock.patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_) as spy:
            step(**inputs)
        sources = (source for call in spy.call_args_list for source in call.args[1])
        return sum(source.untyped_storage() in storages for source in sources)

    assert [casts(), casts()] == [30, 0]


def with_the_average(model, weight):
    average = AveragedModel(model)
    weight.detach().neg_()
    average.update_parameters(model)
    weight.detach().mul_(3)
    average.update_parameters(model)
    torch._foreach_copy_(
        [p.data for p in model.parameters()], [p.data for p in average.parameters()]
    )


def by_a_second_optimizer(library):
    def write(model, weight):
        weight.grad = torch.ones_like(weight).triu()
        library.optim.AdamW([weight], lr=0.5, fused=True).step()
        weight.grad = None

    return write


def write_as_a_card_does(weight):
    """Its foreach and fused kernels take the address as if to read."""
    new = weight.detach() * -2
    ctypes.memmove(torch._C._data_address(weight), new.data_ptr(), weight.nbytes)


class Fused(torch.optim.SGD):
    def step(self):
        write_as_a_card_does(*self.param_groups[0]["params"])


WRITES = {
    "a card's optimizer": lambda m, w: Fused([w]).step(),
    "a card's foreach": lambda m, w: (write_as_a_card_does(w), increment_version(w)),
    "load_state_dict": lambda m, w: m.load_state_dict({k: -v for k, v in m.state_dict().items()}),
    "assign": lambda m, w: m.load_state_dict(
        {k: -v for k, v in m.state_dict().items()}, assign=True
    ),
    "data": lambda m, w: w.data.mul_(-2),
    "a row of data": lambda m, w: w.data[3].fill_(2),
    "new data": lambda m, w: setattr(w, "data", w.data.flip(0)),
    "numpy": lambda m, w: w.detach().numpy().fill(0.3),
    "torch's optimizer": by_a_second_optimizer(torch),
    "our optimizer": by_a_second_optimizer(ff),
    "averaging": with_the_average,
    "a second step": lambda m, w: step_of(m, HALF, adamw)(**BATCHES[1]),
}


def assert_write_is_seen(write, steps_before):
    model = bert()
    optimizer = ff.optim.AdamW(model.parameters(), lr=0)
    step = step_of(model, HALF, lambda _: optimizer)
    before = [step(**BATCHES[0]) for _ in range(steps_before)][-1]
    write(model, model.bert.encoder.layer[0].attention.self.value.weight)
    with torch.autocast("cpu", HALF):
        expected = copy.deepcopy(model)(**BATCHES[0]).loss
    assert abs(expected - before) > 4e-3
    assert abs(step(**BATCHES[0]) - expected) < 1e-3
    return step


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_copy_is_never_stale(write):
    assert_write_is_seen(write, steps_before=2)


def test_nor_when_torchs_code_takes_a_group(monkeypatch):
    model = bert()
    weight = model.bert.encoder.layer[0].attention.self.value.weight
    monkeypatch.setattr(ff.optim.adam, "torch_adam", lambda *_, **__: write_as_a_card_does(weight))
    step = step_of(model, HALF, lambda _: ff.optim.AdamW([weight], amsgrad=True))
    assert abs(step(**BATCHES[0]) - step(**BATCHES[0])) > 4e-3


def test_nor_when_a_hook_of_the_optimizer_writes():
    def clamping(model):
        optimizer = adamw(model)
        weights = [parameter.data for parameter in model.parameters()]
        optimizer.register_step_post_hook(lambda *_: torch._foreach_clamp_max_(weights, 0.1))
        return optimizer

    assert_trains_as_the_loop(bert(), BATCHES, HALF, clamping, tolerance=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_with_lora(reentrant):
    peft = pytest.importorskip("peft")
    from tests.huggingface.models import build, enable_checkpointing

    def adapted():
        model = build("llama", "ForCausalLM", "sdpa", dropout=0.1)
        lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return ff.accelerate(peft.get_peft_model(model, lora), skip_padding=True)

    batches, plain, checkpointed = [batch((5, 2, 7), "tokens")] * 3, adapted(), adapted()
    enable_checkpointing(checkpointed, reentrant)
    # Kept copies of frozen weights are joined for one product, which rounds otherwise than three.
    for model in (plain, checkpointed):
        assert_trains_as_the_loop(model, batches, HALF, tolerance=2e-3)
    torch.testing.assert_close(plain.state_dict(), checkpointed.state_dict(), rtol=0, atol=0)


def test_wrong_arguments_are_named():
    model = bert()
    optimizer = adamw(model)
    for arguments, kind, message in (
        ((model.forward, optimizer), TypeError, "model must be"),
        ((model, None), TypeError, "optimizer must be"),
        ((model, optimizer, "fp16"), ValueError, "dtype must be"),
    ):
        with pytest.raises(kind, match=message):
            ff.TrainingStep(*arguments)
    with pytest.raises(ValueError, match="pass labels in the batch"):
        ff.TrainingStep(model, optimizer)(input_ids=BATCHES[0]["input_ids"])
    with pytest.raises(ValueError, match="no parameter that needs a gradient"):
        ff.TrainingStep(model.requires_grad_(False), optimizer)
