import json
from types import SimpleNamespace

import pytest
import torch

import fastformer as ff
from fastformer.backends import choice, reference
from fastformer.cli.torch_build import build_advice

CUDA_126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def pretend_card(monkeypatch):
    def pretend(major, minor, built_for):
        card = SimpleNamespace(name="Card", major=major, minor=minor, total_memory=2**34)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)

    return pretend


def test_info_tells_versions_instruction_set_and_back_ends(run):
    status, out, _ = run("info", "--json")
    data = json.loads(out)
    assert status == 0
    assert data["machine"]["versions"]["fastformer"] == ff.__version__
    assert data["machine"]["instruction_set"] == choice.kernels("cpu").instruction_set
    assert {row["backend"] for row in data["backends"] if row["device"] == "cpu"} == {"cpu"}
    assert {row["call"] for row in data["backends"]} >= set(reference.ops())


def test_a_p100_under_a_new_build_gets_the_install_line(run, pretend_card):
    pretend_card(6, 0, CUDA_130)
    _, out, _ = run("info")
    assert "no code for Card (sm_60)" in out
    assert '"torch<2.15" --index-url https://download.pytorch.org/whl/cu126' in out
    for command in ("bench", "check"):
        status, _, err = run(command, "--device", "cuda")
        assert status == 2
        assert "whl/cu126" in err


@pytest.mark.parametrize(
    ("capability", "built_for", "advice"),
    [
        ((6, 1), CUDA_126, None),
        ((8, 9), CUDA_130, None),
        ((13, 0), CUDA_130, None),
        ((9, 0), ["sm_90a"], None),
        ((7, 0), CUDA_130, "cu126"),
        ((12, 0), CUDA_126, "cu130"),
        ((10, 0), ["compute_90a"], "cu130"),
        ((3, 7), CUDA_126, "No build"),
    ],
)
def test_which_builds_cover_which_cards(pretend_card, capability, built_for, advice):
    pretend_card(*capability, built_for)
    given = build_advice(torch.device("cuda:0"))
    assert given is None if advice is None else advice in given


def test_version_and_a_missing_command(run):
    assert run("--version")[:2] == (0, f"fastformer {ff.__version__}\n")
    assert run()[0] == 2
