"""The rows of the optimizer and of `TrainingStep`."""

import pytest
import torch

from fastformer.bench import host, runner, stand_ins, whole_step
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


@pytest.fixture
def launches(monkeypatch):
    def count(path, architecture):
        workload = host.HostWholeStep(f"accelerate+{path}", torch.float16)
        if reason := workload.obstacle():
            pytest.skip(reason)
        monkeypatch.setenv("FASTFORMER_CUDA_EMULATE", architecture)
        stand_ins._process.cache_clear()  # a process keeps the card that it started with
        result = runner.benchmark(workload, CPU, seconds=0, without=[STOCK])
        assert result.status == "passed", result.remark
        return result.measurements[OURS].counts["launches"]

    yield count
    stand_ins._process.cache_clear()


def test_an_fp16_step_of_twelve_layers_has_at_most_400_launches_on_ampere(launches):
    assert 12 * 12 < launches("triton", "sm_80") <= 400


def test_so_has_a_t4_and_a_p100_adds_only_the_sums_of_its_split_products(launches):
    on_a_t4 = launches("cuda", "sm_75")
    assert 12 * 12 < on_a_t4 <= 400
    split_gradients, activations_in_an_epilogue = 4 * 12, 12
    assert launches("cuda", "sm_60") == on_a_t4 + split_gradients - activations_in_an_epilogue
