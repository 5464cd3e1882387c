"""Pickles name internal paths and lack newer attributes. They must load and compute as they did."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fastformer as ff
from tests.released import interface, label, stored
from tests.released.results import assert_same, embeddings, results

ROOT = Path(__file__).parents[2]


def assert_works(model, case):
    """Also after a copy, and after today's code has stored it again."""
    torch.save(model, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (model, again, copy.deepcopy(model)):
        assert_same(results(each, case["inputs"]), case["results"])


@pytest.mark.parametrize("path", stored("nn/*.pt") + stored("models/*.pt"), ids=label)
def test_a_model_gives_its_outputs_and_gradients(path):
    case = torch.load(path, weights_only=False)
    assert_works(case["model"], case)


class Placeholder(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()

    def __setstate__(self, state):
        self.__init__()


def load_forgivingly(path):
    """Also tells whether all was found. Only what other packages have removed may be missing."""
    missing = []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                if module.startswith(("fastformer", "tests")):
                    raise
                missing.append(name)
                return Placeholder

    forgiving = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(path, weights_only=False, pickle_module=forgiving), not missing


def on_installed_transformers(old):
    """A fresh stock model that is given the weights of `old`, and all that we had added to it."""
    stock = next(c for c in type(old).__mro__ if c.__module__.startswith("transformers.models."))
    saved = {name: value for name, value in vars(old.config).items() if not name.startswith("_")}
    config = type(old.config)(**saved)
    new = stock(config)
    new.load_state_dict(old.state_dict())
    config._attn_implementation_internal = old.config._attn_implementation_internal
    old_modules = dict(old.named_modules())
    for name, module in new.named_modules():
        twin = old_modules.get(name)
        if any(base.__module__.startswith("fastformer.") for base in type(twin).__mro__):
            module.__class__ = type(twin)
        if twin is not None:
            vars(module).update(vars(twin) | vars(module))
    return new


@pytest.mark.parametrize("path", stored("huggingface/*.pt"), ids=label)
def test_a_hugging_face_model_gives_its_outputs_and_gradients(path):
    """transformers' own part of a pickle holds only for the version that wrote it."""
    transformers = pytest.importorskip("transformers")
    case, is_whole = load_forgivingly(path)
    assert_works(on_installed_transformers(case["model"]), case)
    if is_whole and case["transformers"] == transformers.__version__:
        assert_works(case["model"], case)


@pytest.mark.parametrize("path", stored("objects.pickle"), ids=label)
def test_embedders_outputs_and_references_to_public_names(path):
    pytest.importorskip("tokenizers")
    objects = pickle.loads(path.read_bytes())
    assert_same(embeddings(objects["embedder"]), objects["embeddings"])
    assert objects["embedded"].units[0] == "[CLS]"
    assert len(objects["embedded"].vectors) == len(objects["embedded"].units)
    for output in objects["outputs"]:
        assert output.loss is output[0]
        assert output.logits is output["logits"]
    assert objects["call"].op == "add_layer_norm"
    assert objects["public"].items() <= interface.public_objects().items()


@pytest.mark.parametrize("path", stored("configs.pt"), ids=label)
def test_configs_load_as_weights_once_the_user_allows_their_classes(path):
    classes = [ff.models.BertConfig, ff.models.TransformerConfig]
    with torch.serialization.safe_globals(classes):
        assert torch.load(path, weights_only=True) == [each.preset("tiny") for each in classes]


def test_a_pickle_is_the_first_thing_to_import_the_package():
    code = """
import sys, torch
for path in sys.argv[1:]:
    case = torch.load(path, weights_only=False)
    case["model"](**case["inputs"])
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, *stored("models/*.pt")], check=True, cwd=ROOT)
