import pytest
import torch

from fastformer.backends import reference
from fastformer.bench import catalog, machine

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


def plan(monkeypatch, device, has_bf16, **options):
    monkeypatch.setattr(machine, "has_bf16", lambda _: has_bf16)
    workloads = catalog.benchmarks(device, **options)
    by_name = {workload.name: reason for workload, reason in workloads.items()}
    assert len(by_name) == len(workloads)
    return by_name


@pytest.mark.parametrize(("quick", "size"), [(False, "4x12x512x64"), (True, "2x8x512x64")])
def test_bf16_products_are_left_out_only_where_they_crawl(monkeypatch, quick, size):
    name = f"attention/unmasked/bf16/{size}"
    assert plan(monkeypatch, CPU, True, quick=quick)[name] is None
    assert "no BF16 instructions" in plan(monkeypatch, CPU, False, quick=quick)[name]
    assert plan(monkeypatch, CPU, False, quick=quick, dtypes=[torch.bfloat16])[name] is None


@pytest.mark.parametrize(("has_bf16", "half"), [(True, "bf16"), (False, "fp16")])
def test_a_gpu_gets_its_own_half_dtype(monkeypatch, has_bf16, half):
    names = plan(monkeypatch, GPU, has_bf16)
    assert {name.split("/")[2] for name in names} == {"fp32", half}
    assert f"bert_step/padding/{half}/64x512" in names


def test_a_gpu_gets_each_of_torchs_attention_kernels():
    baselines = next(catalog.checks(torch.float16)).baselines(GPU)
    assert set(baselines) == {"sdpa-flash", "sdpa-cudnn", "sdpa-efficient", "sdpa-math", "plain"}


def test_launch_paths_are_stood_in_for_only_without_a_card(monkeypatch):
    def paths(device):
        names = [name for name in plan(monkeypatch, device, False) if name.startswith("host/")]
        return {"/".join(name.split("+")[1].split("/")[:2]) for name in names}

    in_both = {f"{path}/{t}" for path in ("cuda", "triton", "cpu") for t in ("fp32", "fp16")}
    assert paths(CPU) == {*in_both, "sentence/fp32"}
    assert paths(GPU) == {"card/fp32", "card/fp16", "sentence/fp32", "sentence/fp16"}


def test_quick_needs_no_model():
    ops = {workload.op for workload in catalog.benchmarks(CPU, quick=True)}
    assert ops == set(reference.ops())


@pytest.mark.parametrize("op", ["add_rms_norm", "gated_feed_forward", "rotary"])
def test_a_row_with_a_target_is_timed_in_both_dtypes_and_beside_the_compiler(op):
    rows = [w for w in catalog.benchmarks(CPU) if w.op == op and w.size.startswith("4096x")]
    assert [w.dtype for w in rows] == [torch.float32, torch.bfloat16]
    assert {w.baselines(CPU) for w in rows} == {("plain", "torch.compile")}
