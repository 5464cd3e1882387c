import json
import os
from fractions import Fraction

import pytest
import torch
from huggingface_hub import errors as hub_errors
from safetensors.torch import load_file, save_file

from fastformer import models
from fastformer.models import BertForPreTraining, BertForSequenceClassification, BertModel
from tests.huggingface.models import transformers
from tests.models.berts import SIZES, build
from tests.models.test_bert import KINDS, PRETRAINING, SEQUENCE, batch, twins
from tests.nn.twins import assert_near

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture
def folder(tmp_path):
    build(PRETRAINING).save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [(kind, {"id2label": {0: "a", 1: "b", 2: "c"}}) for kind in KINDS]
    + [(PRETRAINING, {"tie_word_embeddings": False})],
)
def test_there_and_back(kind, changes, tmp_path):
    ours = build(kind, **changes)
    ours.save_pretrained(tmp_path / "ours")
    theirs, report = getattr(transformers, kind).from_pretrained(
        tmp_path / "ours", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_weights(theirs, ours)
    theirs.save_pretrained(tmp_path / "theirs")
    back = getattr(models, kind).from_pretrained(tmp_path / "theirs")
    assert_same_weights(back, ours)
    assert back.config == ours.config
    assert not back.training


def test_shards_in_half_precision(tmp_path):
    ours, theirs = twins(PRETRAINING)
    theirs.half().save_pretrained(tmp_path, max_shard_size="4KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    assert_same_weights(BertForPreTraining.from_pretrained(tmp_path), ours.half().float())
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {shards[1].name}"):
        BertModel.from_pretrained(tmp_path)


def test_the_oldest_checkpoints(tmp_path):
    model = build(PRETRAINING)
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    weights["bert.embeddings.position_ids"] = torch.arange(16)
    torch.save(weights, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(SIZES))
    assert_same_weights(BertForPreTraining.from_pretrained(tmp_path), model)
    assert_same_weights(BertModel.from_pretrained(str(tmp_path)), model.bert)


def test_only_tensors_are_unpickled(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"x": Fraction(1, 2)}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        BertModel.from_pretrained(folder)


def test_a_new_head_is_reported(tmp_path):
    build().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no weights for classifier.weight, classifier.bias;"):
        model = BertForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    assert_same_weights(model.bert, build())
    assert model.classifier.weight.shape == (5, 16)
    assert 0.01 < model.classifier.weight.std() < 0.03


def test_missing_and_spare_layers_are_reported(folder):
    with pytest.warns(UserWarning, match=r"no weights for encoder\.layer\.2\..* and 6 more"):
        BertModel.from_pretrained(folder, num_hidden_layers=3)
    with pytest.warns(UserWarning, match=r"no place for encoder\.layer\.1\."):
        BertModel.from_pretrained(folder, num_hidden_layers=1)


def test_a_head_of_another_size(tmp_path):
    build(SEQUENCE, id2label={0: "a", 1: "b"}).save_pretrained(tmp_path)
    load = BertForSequenceClassification.from_pretrained
    with pytest.raises(ValueError, match=r"classifier.weight is \[2, 16\] .* \[3, 16\]"):
        load(tmp_path, num_labels=3)
    with pytest.warns(UserWarning, match="classifier.weight"):
        assert load(tmp_path, num_labels=3, ignore_mismatched_sizes=True).config.num_labels == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("model_type", "roberta"), ("is_decoder", True), ("position_embedding_type", "relative_key")],
)
def test_another_architecture_is_refused_by_name(folder, name, value):
    edit_config(folder, **{name: value})
    with pytest.raises(ValueError, match=f"{name} is {value!r}"):
        BertModel.from_pretrained(folder)


def test_another_models_weights(folder):
    path = folder / "model.safetensors"
    save_file({f"other.{name}": t.clone() for name, t in load_file(path).items()}, path)
    with pytest.raises(ValueError, match=r"none of a BERT's weights; it has other\."):
        BertModel.from_pretrained(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_damaged_and_absent_files(folder, file):
    os.truncate(folder / file, 50)
    with pytest.raises(ValueError, match=file):
        BertModel.from_pretrained(folder)
    (folder / file).unlink()
    with pytest.raises(FileNotFoundError, match=file):
        BertModel.from_pretrained(folder)


def test_names_go_to_the_hub_and_paths_do_not(folder, monkeypatch):
    def download(name, file, revision):
        if (name, revision) != ("someone/bert", "v1") or not (folder / file).exists():
            raise hub_errors.LocalEntryNotFoundError("not cached")
        return str(folder / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model = BertModel.from_pretrained("someone/bert", revision="v1")
    assert_same_weights(model, build(PRETRAINING).bert)
    with pytest.raises(OSError, match="someone/else is not a folder, and the Hub gave no config"):
        BertModel.from_pretrained("someone/else")
    for path in (folder / "absent", "./absent", str(folder / "config.json")):
        with pytest.raises(FileNotFoundError, match=r"is not a folder$"):
            BertModel.from_pretrained(path)


def test_bert_base_matches_transformers():
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache("google-bert/bert-base-uncased", "model.safetensors")
    if not isinstance(cached, str):
        pytest.skip("google-bert/bert-base-uncased has not been downloaded")
    inputs, real = batch()
    inputs["input_ids"] += 2000
    with torch.no_grad():
        ours, theirs = (
            library.BertModel.from_pretrained(os.path.dirname(cached))(**inputs).last_hidden_state
            for library in (models, transformers)
        )
    assert_near(ours[real] - theirs[real], torch.zeros_like(ours[real]), 1e-4)
