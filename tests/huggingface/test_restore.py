import pickle

import pytest
import torch

import fastformer as ff
from fastformer import acceleration
from tests.huggingface.models import batch, build, masked_batch, transformers
from tests.nn.test_restore import CLONES
from tests.nn.twins import accelerated, assert_untouched
from tests.released import label, stored
from tests.released.test_pickles import load_forgivingly, on_installed_transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*(has no effect|keeps its own|nothing to swap)")


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize(
    ("kind", "head", "attention"),
    [
        ("bert", "ForMaskedLM", "sdpa"),
        ("distilbert", "ForMaskedLM", "eager"),
        ("llama", "ForCausalLM", "sdpa"),
        ("falcon", "ForCausalLM", "eager"),
        ("t5", "ForSeq2SeqLM", "eager"),
    ],
)
def test_nothing_of_ours_remains(kind, head, attention, clone):
    stock, inputs = build(kind, head, attention), masked_batch()
    fused = ff.accelerate(accelerated(stock), skip_padding=True, skip_logits=True)
    fused(**inputs).loss.backward()
    expected = stock(**inputs)
    model = ff.restore(CLONES[clone](fused))
    assert_untouched(model, stock)
    assert torch.equal(model(**inputs).logits, expected.logits)


@pytest.mark.parametrize("kind", ["falcon", "llama"])
def test_a_swap_that_fails_at_its_last_step_leaves_nothing(kind, monkeypatch):
    model, stock = (build(kind, "ForCausalLM") for _ in range(2))
    monkeypatch.setattr(acceleration, "_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ff.accelerate(model, skip_padding=True, skip_logits=True)
    assert_untouched(model, stock)


def test_each_tower_gets_its_own_name_back():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    names = {"": "sdpa", "text_config": "eager", "vision_config": "sdpa"}
    config = transformers.CLIPConfig(
        text_config=sizes,
        vision_config=sizes | {"num_attention_heads": 2},
        attn_implementation=names,
    )
    with torch.device("meta"):
        stock = transformers.CLIPModel(config)
    assert stock.config.text_config._attn_implementation == "eager"
    assert_untouched(ff.restore(accelerated(stock)), stock)


def test_a_later_choice_of_the_users_stays():
    model = ff.accelerate(build("llama", attention="sdpa"))
    model.set_attn_implementation("eager")
    assert ff.restore(model).config._attn_implementation == "eager"


def test_a_model_loaded_by_name_gets_the_default():
    import fastformer.huggingface  # noqa: F401

    model = build("llama", attention="fastformer")
    model(**batch()[0])
    assert_untouched(ff.restore(model), build("llama", attention="sdpa"))


@pytest.mark.parametrize("path", stored("huggingface/*.pt"), ids=label)
def test_a_released_pickle(path):
    case, _ = load_forgivingly(path)
    model = ff.restore(on_installed_transformers(case["model"]))
    with ff.trace() as calls:
        model(**case["inputs"])
    assert not calls
    assert model.config._attn_implementation == "sdpa"
    names = {name for module in model.modules() for name in vars(module)}
    assert not [name for name in names if "fastformer" in name or name.startswith("skip_")]
    assert b"fastformer" not in pickle.dumps([type(module) for module in model.modules()])
