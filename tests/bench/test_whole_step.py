"""The rows of the optimizer and of `TrainingStep`."""

import pytest
import torch

from fastformer.bench import host, runner, whole_step
from fastformer.bench.bert import BertShape
from fastformer.bench.steps import STOCK
from fastformer.bench.workload import OURS

CPU, TINY = torch.device("cpu"), BertShape(1, 16, 2, 50)


@pytest.mark.parametrize(
    "workload",
    [
        whole_step.OptimizerStep("", torch.float32, TINY),
        whole_step.WholeStep("", torch.float32, 2, 8, padded=True, model=TINY),
        whole_step.OwnWholeStep("", torch.float32, 2, 8, padded=True, model=TINY),
    ],
    ids=lambda workload: type(workload).__name__,
)
def test_each_contender_runs_after_a_check(workload):
    if reason := workload.obstacle():
        pytest.skip(reason)
    result = runner.check(workload, CPU)
    assert (result.status, result.backends) == ("passed", ["cpu"])
    for name in (OURS, *workload.baselines(CPU)):
        runner.warmed_up(workload, name, CPU).run()


def test_an_fp16_step_of_twelve_layers_has_at_most_400_launches():
    workload = host.HostWholeStep("accelerate+cuda", torch.float16)
    if reason := workload.obstacle():
        pytest.skip(reason)
    result = runner.benchmark(workload, CPU, seconds=0, without=[STOCK])
    assert result.status == "passed", result.remark
    assert 12 * 12 < result.measurements[OURS].counts["launches"] <= 400
