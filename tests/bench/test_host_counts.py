"""Bounds on what a 12-layer BERT's step asks of a GPU's host. Counts repeat, where times do not."""

from functools import partial

import pytest
import torch

from fastformer.bench import host, runner, stand_ins
from fastformer.bench.workload import DTYPES, OURS

CPU = torch.device("cpu")
MOST_PYTHON_CALLS, MOST_LAUNCHES = 2200, 500


def counts_of(workload):
    return workload.counts(runner.warmed_up(workload, OURS, CPU), CPU)


@pytest.mark.parametrize("model", host.BERTS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("path", stand_ins.PATHS)
def test_a_step_stays_within_its_calls_and_launches(path, precision, model):
    workload = host.HostStep(f"{model}+{path}", DTYPES[precision])
    if reason := workload.obstacle():
        pytest.skip(reason)
    counts = workload.in_its_setting(partial(counts_of, workload), CPU)
    assert counts["own_launches"] >= 2 * 12  # both passes of each layer's attention
    assert counts["python_calls"] <= MOST_PYTHON_CALLS, counts
    assert counts["launches"] <= MOST_LAUNCHES, counts
