"""The manual's examples run, its commands exist and its links lead somewhere."""

import re

import pytest
import torch

import fastformer as ff
from tests import manual
from tests.accuracy import check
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


def as_flash_attn_documents(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """[..., L, H, D] inputs."""
    k, v = (t.repeat_interleave(q.shape[-2] // t.shape[-2], -2) for t in (k, v))
    scores = torch.einsum("...ihd,...jhd->...hij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    seqlen_q, seqlen_k = scores.shape[-2:]
    behind = torch.arange(seqlen_q)[:, None] + seqlen_k - seqlen_q - torch.arange(seqlen_k)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * behind.abs()
    left, right = (torch.inf if side == -1 else side for side in window_size)
    allowed = (behind <= left) & (-behind <= (0 if causal else right))
    weights = scores.masked_fill(~allowed, -1e30).softmax(-1) * allowed
    return torch.einsum("...hij,...jhd->...ihd", weights, v)


@pytest.fixture
def stand_ins():
    with ff.use_backend("cpu"):
        yield manual.run_blocks(SWAPPING, "def flash_attn_func")


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (6, 6)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.7},
        {"window_size": (1, -1), "softcap": 0.5},
        {"window_size": (-1, 0)},
        {"window_size": (2, 1), "causal": True, "alibi_slopes": torch.linspace(0.1, 0.6, 6)},
    ],
    ids=" ".join,
)
def test_the_stand_ins_for_flash_attn(stand_ins, queries, keys, options):
    randn = Target("cpu").randn
    q, k, v = randn(3, queries, 6, 8), randn(3, keys, 2, 8), randn(3, keys, 2, 8)
    check(stand_ins["flash_attn_func"], as_flash_attn_documents, q, k, v, **options)

    def packed(q, k, v, **options):
        offsets = (torch.arange(4, dtype=torch.int32) * length for length in (queries, keys))
        rows = (t.flatten(0, 1) for t in (q, k, v))
        out = stand_ins["flash_attn_varlen_func"](*rows, *offsets, queries, keys, **options)
        return out.view(q.shape)

    check(packed, as_flash_attn_documents, q, k, v, **options)


def test_the_stand_in_takes_stacked_inputs_and_positional_options(stand_ins):
    function, qkv = stand_ins["flash_attn_func"], Target("cpu").randn(2, 5, 3, 4, 8)
    check(
        lambda qkv: function(*qkv.unbind(-3), 0.0, 0.7, True),
        lambda qkv: as_flash_attn_documents(*qkv.unbind(2), softmax_scale=0.7, causal=True),
        qkv,
    )
    assert not function(*qkv.unbind(-3), 1.0).any()  # all is dropped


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
