"""A sample by default. `--all-architectures` runs every one, and checks the lists in the docs."""

import re
from pathlib import Path

import pytest

from tests.huggingface.architectures import KINDS, Unbuildable, build_small, compare

DOCS = Path(__file__).parents[2] / "docs" / "padding.md"

PACKED = "albert bart bloom deberta-v2 electra gemma2 gpt_oss mixtral modernbert mpnet qwen3 t5"
PADDED = {
    "convbert": "mixes tokens outside attention",
    "lfm2": "mix tokens by other means",
    "llama4_text": "place in its row",
    "switch_transformers": "a limit on experts",
    "big_bird": "rebuilds its layers",
    "deepseek_v32": "no mask for plain attention",
}


def small(kind):
    try:
        return build_small(kind)
    except Unbuildable as reason:
        pytest.skip(str(reason))


def listed(heading):
    section = DOCS.read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    return set(re.findall(r"`([\w-]+)`", section))


@pytest.mark.parametrize("kind", PACKED.split())
def test_is_packed_and_matches_stock(kind, monkeypatch):
    assert compare(small(kind), monkeypatch) is None


@pytest.mark.parametrize(("kind", "reason"), PADDED.items(), ids=PADDED)
def test_runs_padded_and_says_why(kind, reason, monkeypatch):
    assert reason in compare(small(kind), monkeypatch)


def pytest_generate_tests(metafunc):
    if "any_kind" in metafunc.fixturenames:
        skip = pytest.param(None, marks=pytest.mark.skip(reason="needs --all-architectures"))
        wanted = metafunc.config.getoption("--all-architectures")
        metafunc.parametrize("any_kind", KINDS if wanted else [skip])


def test_every_architecture_matches_stock_as_the_docs_say(any_kind, monkeypatch):
    refusal = compare(small(any_kind), monkeypatch)
    assert any_kind in listed("Padded" if refusal else "Packed"), refusal
