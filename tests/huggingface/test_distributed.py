"""Two ranks, of which only one has padding: the proof must keep their collectives in step."""

import copy
import multiprocessing
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fastformer as ff
from tests.huggingface.models import batch, build, enable_checkpointing
from tests.nn.twins import assert_near, ops


def sharded(model):
    for module in [*model.encoder.block, *model.decoder.block, model]:
        fully_shard(module)
    return model


def two_steps(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    return torch.cat([parameter.flatten() for parameter in whole])


def train(rank, store):
    warnings.filterwarnings("error", "skip_padding")
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{store}", **options)
    stock, (inputs, real) = build("t5", "ForSeq2SeqLM", "sdpa"), batch()
    inputs["attention_mask"] |= rank
    inputs["labels"] = inputs["input_ids"].where(real | bool(rank), -100)
    ddp = torch.nn.parallel.DistributedDataParallel
    expected = two_steps(ddp(copy.deepcopy(stock)), inputs)

    def fast(model):
        return ff.accelerate(model, skip_padding=True)

    checkpointed = copy.deepcopy(stock)
    enable_checkpointing(checkpointed, reentrant=False)
    for model in (
        ddp(fast(copy.deepcopy(stock))),
        sharded(fast(checkpointed)),
        fast(sharded(copy.deepcopy(stock))),
    ):
        with ff.trace() as calls:
            assert_near(two_steps(model, inputs), expected)
        assert rank or not ops(calls)["attention"]
    dist.destroy_process_group()


def test_ddp_and_fsdp2_train_as_stock(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # One import of transformers serves both ranks.
    multiprocessing.get_context("forkserver").set_forkserver_preload(
        [__name__, "fastformer.huggingface.swaps"]
    )
    torch.multiprocessing.start_processes(
        train, (tmp_path / "store",), 2, start_method="forkserver"
    )
