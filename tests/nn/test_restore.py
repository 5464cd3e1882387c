import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fastformer as ff
from tests.nn.test_accelerate import Labelled, Tagger, Tanh, classes, tag
from tests.nn.twins import accelerated, assert_near, assert_untouched, randomized
from tests.released import label, stored

CLONES = {
    "itself": lambda model: model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("layer_class", [nn.TransformerEncoderLayer, Labelled])
@pytest.mark.parametrize("clone", CLONES)
def test_nothing_of_ours_remains(clone, layer_class):
    stock = randomized(Tagger(layer_class))
    fused = ff.accelerate(accelerated(stock), skip_padding=True)
    tag(fused).sum().backward()
    model = CLONES[clone](fused)
    parameters = list(model.parameters())
    assert ff.restore(model) is model
    assert_untouched(model, stock)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(tag(model), tag(stock))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_scripts_afterwards_and_can_be_accelerated_again():
    stock = randomized(Tagger())
    model = ff.restore(accelerated(stock, skip_padding=True))
    torch.jit.save(scripted := torch.jit.script(model), io.BytesIO())
    assert_near(tag(scripted), tag(stock))
    with ff.trace() as calls:
        assert_near(tag(ff.accelerate(model)), tag(stock))
    assert calls


def test_what_the_user_added_stays():
    model = Tagger()
    model.encoder.skip_padding = "theirs"
    ff.accelerate(model, skip_padding=True)
    model.encoder.note, seen = "later", []
    model.encoder.register_forward_hook(lambda *_: seen.append(1))
    tag(ff.restore(model))
    assert (model.encoder.skip_padding, model.encoder.note, seen) == ("theirs", "later", [1])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_parametrisation_stays(when):
    stock = randomized(Tagger())
    model = accelerated(stock) if when == "after" else copy.deepcopy(stock)
    for each in (model, stock):
        attention = each.encoder.layers[0].self_attn
        parametrize.register_parametrization(attention, "in_proj_weight", Tanh())
    attention = ff.restore(ff.accelerate(model)).encoder.layers[0].self_attn
    assert torch.equal(tag(model), tag(stock))
    parametrize.remove_parametrizations(attention, "in_proj_weight")
    assert type(attention) is nn.MultiheadAttention


@pytest.mark.parametrize("clone", CLONES)
def test_what_was_built_from_our_modules_was_not_accelerated(clone):
    built = nn.ModuleList(
        [
            ff.nn.MultiheadAttention(8, 2),
            ff.nn.Transformer(8, 2, 1, 1, 8),
            ff.nn.TransformerEncoder(Labelled(8, 2, 8), 1),
            nn.TransformerDecoder(ff.nn.TransformerDecoderLayer(8, 2, 8), 1),
        ]
    )
    model = ff.restore(CLONES[clone](accelerated(built, skip_padding=True)))
    assert classes(model) == classes(built)
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in built.modules()]


def test_our_own_models_stay():
    model = ff.models.Transformer(ff.models.TransformerConfig.preset("tiny"))
    before = classes(model)
    assert classes(ff.restore(model)) == before


@pytest.mark.parametrize("path", stored("nn/*skip_padding.pt") + stored("nn/tr*.pt"), ids=label)
def test_a_released_pickle(path):
    case = torch.load(path, weights_only=False)
    model, inputs = case["model"].train(), case["inputs"]
    before = model(**inputs)
    ff.restore(model)
    assert b"fastformer" not in pickle.dumps(model)
    assert not any(hasattr(module, "skip_padding") for module in model.modules())
    assert_near(model(**inputs)[0], before[0])  # an example with no padding


def test_a_released_subclass_of_a_twin_keeps_its_class():
    model = torch.load(stored("nn/ff-subclass.pt")[0], weights_only=False)["model"]
    assert type(ff.restore(model)).__name__ == "HalvedLayer"


def test_a_bad_argument_is_named():
    with pytest.raises(TypeError, match=r"^model must be a torch\.nn\.Module, not str"):
        ff.restore("bert")
