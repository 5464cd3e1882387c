"""Model folders open, and unfinished runs end as they would have."""

import json
import pickle
import shutil

import pytest
import torch

import fastformer as ff
from tests.released import RELEASES, commands, label
from tests.released.results import assert_same, embeddings, results

for _module in ("filelock", "sacrebleu", "safetensors", "tokenizers"):
    pytest.importorskip(_module)

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=label)


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Also moves into a copy of the runs."""
    monkeypatch.chdir(shutil.copytree(release / "commands", tmp_path / "copy"))
    return json.loads((release / "commands/expected.json").read_text("utf-8"))


def test_saved_models_give_their_outputs_and_gradients(release):
    for name, (kind, inputs, before) in torch.load(release / "folders/expected.pt").items():
        model = getattr(ff.models, kind).from_pretrained(release / "folders" / name)
        assert_same(results(model, inputs), before)


@pytest.mark.parametrize("name", commands.TRAINING)
def test_an_unfinished_run_resumes_to_the_same_losses(expected, name):
    before = expected["losses"][name]
    assert f"loss at {commands.STEPS}" in before
    losses = commands.resume(name)
    assert {key: losses.get(key) for key in before} == pytest.approx(before, rel=1e-4)


@pytest.mark.parametrize("name", commands.INFERENCE)
def test_an_unfinished_run_predicts_the_same(expected, name):
    assert commands.run(commands.INFERENCE[name]) == (0, expected["printed"][name][1])


def test_a_finished_run_gives_the_same_embeddings(release):
    before = pickle.loads((release / "objects.pickle").read_bytes())["embeddings"]
    embedder = ff.models.BertEmbedder.from_pretrained(release / "commands/pretrained")
    assert_same(embeddings(embedder), before)
