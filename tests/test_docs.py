"""The manual's examples run, its commands exist and its links lead somewhere."""

import re

import pytest
import torch

import fastformer as ff
from tests import manual
from tests.manual import ROOT
from tests.targets import Target

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
SWAPPING = "docs/swapping.md"


def run_on_kernels(page):
    """The ops that the page's examples reach."""
    with ff.trace() as calls:
        manual.run_blocks(page)
    return {call.op for call in calls if call.backend in ("cpu", "cuda", "triton")}


def test_the_readmes_examples_run_on_the_kernels():
    assert run_on_kernels("README.md") >= {"attention", "add_layer_norm", "linear_cross_entropy"}


def test_the_examples_of_swapping_run_with_small_models_for_the_downloads(monkeypatch):
    from tests.huggingface.models import build, transformers

    def substitute(kind, head):
        def from_pretrained(name, attn_implementation="sdpa"):
            assert kind in name
            return build(kind, head, attn_implementation)

        auto = getattr(transformers, f"AutoModel{head}")
        monkeypatch.setattr(auto, "from_pretrained", from_pretrained)

    substitute("bert", "ForSequenceClassification")
    substitute("gpt2", "ForCausalLM")
    assert run_on_kernels(SWAPPING) >= {"packed_attention", "attention", "feed_forward"}


def test_every_command_is_one_that_the_parser_takes():
    scripts = [script for page in PAGES for script in manual.blocks(page, "sh")]
    found = [arguments for script in scripts for arguments in manual.commands(script)]
    assert ["bench", "--quick"] in found
    for arguments in found:
        manual.assert_parses(arguments)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"```.*?```", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_table_of_torchs_functions():
    rows = re.findall(r"^\| `(F\..*\))` \| `(ff\..*\))` \|$", (ROOT / SWAPPING).read_text(), re.M)
    randn, names = Target("cpu").randn, ("x", "residual", "w1", "w2", "b1", "b2", "b")
    tensors = {name: randn(*[4] * (1 + (name[0] != "b"))) for name in names}
    tensors |= {"F": torch.nn.functional, "ff": ff, "p": 0.0, "width": 4, "target": torch.arange(4)}
    assert len(rows) == 3
    for theirs, ours in rows:
        tensors["w"] = randn(4) if "norm" in ours else randn(4, 4)
        with ff.use_backend("cpu"):
            torch.testing.assert_close(eval(ours, tensors), eval(theirs, tensors))
