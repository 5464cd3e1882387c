"""The workloads of `fastformer bench` under pytest-benchmark, one test for each contender."""

import pytest
import torch

from fastformer.bench import catalog, machine
from fastformer.bench.workload import DTYPES, OURS


def pytest_addoption(parser):
    group = parser.getgroup("fastformer")
    group.addoption("--quick", action="store_true", help="the workloads of `bench --quick`")
    group.addoption("--dtype", action="append", default=[], choices=DTYPES, help="may be repeated")
    group.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")


def _device(config):
    return torch.device(config.getoption("device"))


@pytest.fixture
def device(request):
    return _device(request.config)


def pytest_generate_tests(metafunc):
    config, cases = metafunc.config, []
    dtypes = [DTYPES[name] for name in config.getoption("dtype")]
    plan = catalog.benchmarks(_device(config), dtypes, config.getoption("quick"))
    for workload, reason in plan.items():
        if getattr(workload, "is_stood_in", False):
            reason = "needs a process of its own, as `fastformer bench host` gives it"
        marks = [pytest.mark.skip(reason=reason)] if reason else []
        for name in (OURS, *workload.baselines(_device(config))):
            cases.append(pytest.param(workload, name, id=f"{workload.name}/{name}", marks=marks))
    metafunc.parametrize(("workload", "name"), cases)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["fastformer"] = machine.describe(_device(config))
