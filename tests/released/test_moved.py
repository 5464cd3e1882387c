"""The table of moved paths, and the three states that an old module can be in."""

import importlib
import inspect
import pkgutil
import sys

import pytest

from fastformer import moved


@pytest.mark.parametrize("old", moved.MOVED)
def test_an_old_path_gives_the_object_at_the_new_one(old):
    if old.startswith("huggingface"):
        pytest.importorskip("transformers")
    paths = (f"fastformer.{path}".rsplit(".", 1) for path in (old, moved.MOVED[old]))
    before, now = (pkgutil.resolve_name(":".join(path)) for path in paths)
    assert before is now


@pytest.mark.parametrize("name", ["fastformer.models.bert", "fastformer.models.bert_config"])
def test_other_names_are_still_missing(name):
    with pytest.raises(AttributeError, match=f"'{name}' has no attribute 'Nothing'"):
        _ = importlib.import_module(name).Nothing


def test_a_module_that_is_imported_later_keeps_its_own_names_and_source(tmp_path, monkeypatch):
    (tmp_path / "lost_a_class.py").write_text("kept = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(moved, "_PATHS", {"lost_a_class.Old": "inspect.Signature"})
    monkeypatch.setattr(moved, "_OLD_MODULES", {"lost_a_class"})
    importlib.import_module("lost_a_class")
    module = sys.modules.pop("lost_a_class")
    assert (module.kept, module.Old) == (1, inspect.Signature)
    assert module.__spec__.loader.get_source("lost_a_class") == "kept = 1\n"
