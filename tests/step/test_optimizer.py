"""`ff.optim` among torch's tools."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastformer as ff
from tests.step.models import batch, bert


def train(model, optimizer, steps=3, max_norm=None, scheduler=None):
    for step in range(steps):
        optimizer.zero_grad()
        sum((p * (step + 1)).sin().abs().sum() for p in model.parameters()).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()


def twins(*tensors):
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(4, 6), torch.randn(9), *tensors])
    return model, copy.deepcopy(model)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True}, {"lr": torch.tensor(0.1)}, {"foreach": True}, {"fused": True}],
    ids=str,
)
def test_what_the_kernels_do_not_cover_goes_to_torch(options):
    odd = [torch.randn(3, 4).T, torch.randn(5).double(), torch.randn(0), torch.randn(2).cfloat()]
    ours, theirs = twins(*odd[1:2] if "fused" in options else odd)
    with ff.trace() as calls:
        train(ours, ff.optim.AdamW(ours.parameters(), **options, max_grad_norm=0.5))
    train(theirs, torch.optim.AdamW(theirs.parameters(), **options), max_norm=0.5)
    assert_same(ours, theirs)
    assert bool(calls) == (not options.keys() & {"amsgrad", "lr"})


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("libraries", [(ff, torch), (torch, ff)], ids=["to torch", "from torch"])
def test_state_dicts_load_both_ways_under_a_scheduler(name, libraries):
    def run(model, *libraries):
        saved = None
        for library in libraries:
            optimizer = getattr(library.optim, name)(model.parameters(), 0.1, (0.8, 0.9), 1e-6, 0.1)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(
                optimizer, 0.1, 10
            )  # which cycles β₁ too
            if saved:
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            train(model, optimizer, scheduler=scheduler)
            saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
        return saved[0]

    ours, theirs = twins()
    saved, expected = run(ours, *libraries), run(theirs, torch, torch)
    assert_same(ours, theirs)
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["state"], expected["state"])


def test_it_is_an_optimizer_like_any_other():
    model, events = twins()[0], []
    optimizer = pickle.loads(pickle.dumps(ff.optim.AdamW(model.parameters(), max_grad_norm=2)))
    assert isinstance(optimizer, torch.optim.AdamW)
    assert (optimizer.max_grad_norm, optimizer.defaults["weight_decay"]) == (2, 0.01)
    optimizer.register_step_post_hook(lambda *_: events.append("hook"))
    weight = optimizer.param_groups[0]["params"][0]
    stale = weight.square().sum()
    assert optimizer.step(lambda: weight.sum().backward() or "loss") == "loss"
    assert events == ["hook"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_wrong_arguments_and_state_are_named():
    model = twins()[0]
    with pytest.raises(ValueError, match="max_grad_norm must be above 0"):
        ff.optim.Adam(model.parameters(), max_grad_norm=0)
    with pytest.raises(TypeError, match="max_grad_norm must be a number"):
        ff.optim.Adam(model.parameters(), max_grad_norm="1")
    train(model, optimizer := ff.optim.Adam(model.parameters()))
    optimizer.state[model[0]]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"moments of shape \[2\]"):
        optimizer.step()


def test_under_the_trainer(tmp_path):
    from tests.huggingface.models import build, transformers

    def trained(library, by_the_trainer, **options):
        model = build("gpt2", "ForCausalLM")
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, max_grad_norm=by_the_trainer, use_cpu=True, report_to=[]
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (16, 5))]
        optimizer = library.optim.AdamW(model.parameters(), eps=1e-4, **options)
        transformers.Trainer(model, arguments, None, rows, optimizers=(optimizer, None)).train()
        return model

    assert_same(trained(ff, 0, max_grad_norm=0.1), trained(torch, 0.1))


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_a_step_under_a_distributed_wrapper(tmp_path, wrap):
    """One rank is enough for the wrappers' hooks and tensors. The commands' tests have two."""
    from torch.distributed.fsdp import fully_shard

    def trained(wrap):
        model = wrap(bert())
        optimizer = ff.optim.AdamW(model.parameters(), eps=1e-3, max_grad_norm=0.1)
        step = ff.TrainingStep(model, optimizer, torch.bfloat16)
        for _ in range(2):
            step.accumulate(**batch((5, 2)))
            step(**batch((3, 4)))
        return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = trained(fully_shard if wrap == "fsdp" else nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(wrapped, trained(lambda model: model), rtol=0, atol=2e-5)
