"""`install()` where flash-attn is missing, broken, on too old a card, and in working order."""

import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys

import pytest
import torch

from fastformer import flash_attn as fa
from tests import manual

T4, A100 = (7, 5), (8, 0)
WORKING = "def flash_attn_func(): ..."
BROKEN = "raise ImportError('undefined symbol')"

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("flash_attn") is not None, reason="the real flash-attn is installed"
)


@pytest.fixture(autouse=True)
def undone_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


@pytest.fixture
def real(tmp_path, monkeypatch):
    """Puts a package called flash_attn on the path, and cards into the machine."""

    def real(source, *cards):
        folder = tmp_path / "flash_attn"
        folder.mkdir()
        (folder / "__init__.py").write_text(source)
        (folder / "modules.py").write_text("from flash_attn import flash_attn_func")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)

    return real


def test_the_usual_imports_resolve():
    assert fa.install()
    assert fa.install()
    import flash_attn.flash_attn_interface
    from flash_attn import __version__, flash_attn_func
    from flash_attn.bert_padding import unpad_input

    assert flash_attn_func is flash_attn.flash_attn_interface.flash_attn_func is fa.flash_attn_func
    assert unpad_input is fa.bert_padding.unpad_input
    assert __version__.startswith("2.")
    assert importlib.util.find_spec("flash_attn").name == "flash_attn"


def test_the_rest_is_missing_by_name():
    fa.install()
    assert importlib.util.find_spec("flash_attn.cute") is None
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.layers"):
        importlib.import_module("flash_attn.layers.rotary")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn")


def test_a_real_one_that_can_run_is_left_alone(real):
    real(WORKING, A100)
    assert not fa.install()
    assert sys.modules["flash_attn"].flash_attn_func.__module__ == "flash_attn"


@pytest.mark.parametrize(
    ("source", "cards"),
    [(WORKING, []), (WORKING, [T4]), (WORKING, [A100, T4]), (BROKEN, [A100]), ("", [A100])],
    ids=["no card", "old card", "one old card", "broken", "version 4"],
)
def test_one_that_cannot_run_keeps_its_other_modules(real, source, cards):
    real(source, *cards)
    assert fa.install()
    assert sys.modules["flash_attn"].flash_attn_func is fa.flash_attn_func
    assert importlib.import_module("flash_attn.modules").flash_attn_func is fa.flash_attn_func


def test_installing_late_warns_and_mends_the_module(real):
    real(WORKING, T4)
    early = importlib.import_module("flash_attn")
    with pytest.warns(UserWarning, match=r"call install\(\) first"):
        assert fa.install()
    assert early.flash_attn_func is fa.flash_attn_func


def test_the_manuals_examples_run():
    assert manual.run_blocks("docs/flash-attn.md")["out"].shape == (2, 128, 8, 64)


@pytest.mark.parametrize("first", ["", "import transformers"], ids=["before", "after"])
def test_transformers_imports_and_chooses_as_before(first):
    pytest.importorskip("transformers")
    code = f"""
{first}
import sys, fastformer.flash_attn
assert fastformer.flash_attn.install()
assert ("transformers" in sys.modules) == {bool(first)}

from transformers import utils
assert not utils.is_flash_attn_2_available() and not utils.is_flash_attn_4_available()
assert not utils.is_flash_attn_greater_or_equal("2.0")
if not {bool(first)}:  # once is enough, as a model takes seconds to import
    from transformers import AutoModel, LlamaConfig

    config = LlamaConfig(vocab_size=8, hidden_size=8, num_attention_heads=1, num_hidden_layers=0)
    assert AutoModel.from_config(config).config._attn_implementation == "sdpa"
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=manual.ROOT)
