"""The graphs' machinery, on a stand-in for the card."""

import random
import warnings

import pytest
import torch
from torch import nn

import fastformer as ff
from fastformer.bench.lengths import fitted_sentence_lengths
from fastformer.step import graphs, sizes
from fastformer.step.batches import Batch
from tests.step import stand_in
from tests.step.models import (
    assert_trains_as_the_loop,
    batch,
    bert,
    sgd,
    step_of,
    translator,
)
from tests.step.test_training_step import (
    HALF,
    WRITES,
    adamw,
    assert_write_is_seen,
    write_as_a_card_does,
)

pytestmark = pytest.mark.filterwarnings("error:TrainingStep", "error:skip_padding")
# The first is run eagerly, the second is captured, and the third is replayed on other data.
LENGTHS = ((9, 2, 7), (3, 9, 4), (1, 5, 8))


def same_size(labels):
    return [batch(lengths, labels) for lengths in LENGTHS]


def accelerated(kind, head, **flags):
    from tests.huggingface.models import build

    model = build(kind, head, "sdpa", max_position_embeddings=32)
    return ff.accelerate(model, skip_padding=True, **flags)


MODELS = {
    "classifier": (bert, "rows"),
    "tagger": (lambda: bert("BertForTokenClassification"), "tags"),
    "masked": (lambda: bert("BertForPreTraining"), "some"),
    "translator": (translator, "target"),
    "hf-bert": (lambda: accelerated("bert", "ForSequenceClassification"), "rows"),
    "hf-llama": (lambda: accelerated("llama", "ForCausalLM", skip_logits=True), "tokens"),
}


@pytest.mark.parametrize(("make", "labels"), MODELS.values(), ids=MODELS)
def test_one_batchs_launches_serve_another(emulated_card, make, labels):
    batches = same_size(labels)
    if make is translator:  # nothing tells how long its rows may be, so they must have been
        batches = [batch(lengths, labels) for lengths in ((30, 4, 7), (29, 9, 4), (1, 5, 8))]
    assert assert_trains_as_the_loop(make(), batches).graph_count == 1
    (graph,) = emulated_card.graphs
    launches = [step[0][0].name for step in graph.steps if type(step[0]) is tuple]
    assert any("attention" in name for name in launches)
    rows = {
        step[2][0].shape[0]
        for step in graph.steps
        if step[0] is torch.ops.aten.index_select.default
    }
    assert 64 in rows
    assert any("rotary" in name for name in launches) == (labels == "tokens")


def test_two_batches_of_one_size_give_one_list_and_a_replay_waits_for_nothing(emulated_card):
    model = bert(dropout=0.1)
    for inputs in same_size("rows")[1:]:
        optimizer = ff.optim.AdamW(model.parameters(), lr=0, max_grad_norm=1)
        step = step_of(model, HALF, lambda _, optimizer=optimizer: optimizer)
        for _ in range(2):
            step(**inputs)
    first, second = emulated_card.graphs
    assert first.listing() == second.listing()
    names = [str(step[0]) for step in first.steps]
    assert names.count("aten.random_.to") == 1  # for all the layers
    storages = {parameter.untyped_storage() for parameter in model.parameters()}
    for func, arguments, _ in second.steps:
        if "copy" in str(func):
            assert storages.isdisjoint(t.untyped_storage() for t in stand_in.tensors(arguments))

    counted = Batch.of(inputs, model.config)  # on the host's own tensors
    with pytest.MonkeyPatch.context() as patch, stand_in.NoReads():
        patch.setattr(Batch, "of", lambda *_: counted)
        losses = [step(**inputs) for _ in range(2)]
    assert losses[0] != losses[1]  # by dropout alone
    optimizer.param_groups[0]["lr"], before = 0.5, model.classifier.weight.clone()
    step(**inputs)
    assert (model.classifier.weight - before).abs().max() > 0.1


def test_layers_hand_on_their_tokens_unless_something_has_changed_them(emulated_card):
    def casts(edit):
        model = bert("BertForTokenClassification")
        model.bert.encoder.layer[0].register_forward_hook(lambda *call: edit(call[2]))
        assert_trains_as_the_loop(model, same_size("tags"), HALF, tolerance=2e-3)
        return sum("foreach_copy" in str(step[0]) for step in emulated_card.graphs[-1].steps)

    assert (casts(lambda x: None), casts(lambda x: x.neg_())) == (1, 2)
    with pytest.warns(UserWarning, match="TrainingStep runs without"):
        casts(lambda x: [x.data.neg_(), None][1])


def test_a_checkpoint_that_a_replay_would_give_other_dropout_is_found(emulated_card):
    """A graph cannot set the generator back for the second forward pass."""
    from tests.huggingface.models import build, enable_checkpointing

    enable_checkpointing(model := build("gpt2", "ForCausalLM", "sdpa", dropout=0.3), False)
    ff.accelerate(model, skip_padding=True)
    with pytest.warns(UserWarning, match="a graph's replay changes a gradient"):
        assert_trains_as_the_loop(model, same_size("tokens"))


@pytest.mark.parametrize("name", ["data", "new data"])
def test_a_replay_sees_a_write_to_a_weight(emulated_card, name):
    step = assert_write_is_seen(WRITES[name], steps_before=2)
    assert (len(emulated_card.graphs), step.graph_count) == (1, name == "data")


def test_the_card_finds_a_write_that_the_host_cannot(emulated_card):
    """Such as a foreach op's on `.data`, or another graph's."""
    assert assert_write_is_seen(lambda _, weight: write_as_a_card_does(weight), 3).graph_count == 1


class Net(nn.Module):
    """Without a mask, so each shape has its own graph. `extra` joins the loss."""

    def __init__(self, extra=lambda net, x: 0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        )
        self.extra = extra

    def forward(self, x):
        return self.layers(x).square().mean() * (1 + self.extra(self, x))


def rows(*counts):
    generator = torch.Generator().manual_seed(0)
    return [{"x": torch.randn(count, 4, generator=generator)} for count in counts]


def test_a_proof_leaves_no_trace_in_weights_buffers_or_dropout(card):
    step = assert_trains_as_the_loop(Net(), rows(5, 5, 3, 5, 3, 3, 7, 5), tolerance=1e-6)
    assert step.graph_count == 2


def test_the_number_of_graphs_is_bounded(card, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    assert assert_trains_as_the_loop(Net(), rows(*[2, 3, 4, 5] * 3)).graph_count == 2


def test_accumulated_gradients_outlast_other_replays(card):
    def train(**options):
        step = ff.TrainingStep(model := Net(), sgd(model), **options)
        for _ in range(3):
            for inputs in rows(5, 3):
                step.accumulate(**inputs)
            step(**rows(5)[0])
        return model.state_dict()

    torch.testing.assert_close(train(), train(graphs=False))
    assert len(card.graphs) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.eval(),
        lambda net: setattr(net.layers[2], "p", 0.1),
        lambda net: net.layers[0].requires_grad_(False),
        lambda net: net.layers[0].register_forward_hook(lambda *call: call[2].tanh()),
        lambda net: net.layers.insert(1, nn.ReLU()),
        lambda net: net.layers[0].weight.untyped_storage().resize_(4096),  # which moves it
    ],
)
def test_a_changed_model_is_captured_again(card, change):
    def train(**options):
        step = ff.TrainingStep(model := Net(), sgd(model), **options)
        for turn, inputs in enumerate(rows(*[5] * 6)):
            if turn == 3:
                change(model)
            step(**inputs)
        return model.state_dict()

    torch.testing.assert_close(train(), train(graphs=False))
    assert len(card.graphs) == 2


def in_a_capture(net, x):
    return float(torch.cuda.is_current_stream_capturing())


def out_of_memory(net, x):
    if in_a_capture(net, x):
        raise torch.OutOfMemoryError
    return 0


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda net, x: x.mean().item(), "_local_scalar_dense synchronises"),
        (in_a_capture, "a graph's replay changes the loss"),
        (out_of_memory, "no memory"),
        (lambda net, x: 0 * random.random(), "random numbers on the host"),
        (lambda net, x: 0 * net.layers[3].bias.data.add_(1).sum(), "changes its parameters"),
        (lambda net, x: setattr(net, "seen", len(x) + 0.5) or 0, "keep being replaced"),
    ],
)
def test_what_cannot_be_replayed_warns_once_and_loses_no_step(card, monkeypatch, extra, reason):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.warns(UserWarning, match=reason) as caught:
        step = assert_trains_as_the_loop(Net(extra), rows(*[5] * 20), tolerance=1e-6)
    assert (len(caught), step.graph_count) == (1, 0)


class Mean(nn.Module):
    """It knows nothing of packing, and may even average the padding."""

    def __init__(self, masks):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.masks = nn.Embedding(24, 2), masks

    def forward(self, input_ids, attention_mask, labels):
        weights = attention_mask if self.masks else torch.ones_like(attention_mask)
        logits = (self.embedding(input_ids) * weights[..., None]).sum(1) / weights.sum(1, True)
        return nn.functional.cross_entropy(logits, labels)


def test_a_batch_gets_more_padding_only_where_that_changes_nothing(card):
    batches = [batch(lengths) for lengths in ((7, 2), (3, 7), (7, 7), (5, 1), (2, 6))]
    assert assert_trains_as_the_loop(Mean(True), batches).graph_count == 1
    with pytest.warns(UserWarning, match="more padding changes"):
        assert_trains_as_the_loop(Mean(False), batches)
    assert len(card.graphs) == 2


def test_padding_on_the_left_and_a_bad_batch_are_left_to_the_eager_pass(card):
    flipped = [{name: t.flip(-1) for name, t in batch((7, 2)).items()}] * 3
    step = assert_trains_as_the_loop(Mean(True), flipped)
    for _ in range(2):
        with pytest.raises(IndexError, match="out of bounds"):
            step(**batch((7, 2)) | {"labels": torch.tensor([0, 9])})
    assert not card.graphs
    for _ in range(2):
        step(**batch((7, 2)))
    assert step.graph_count == 1


def test_an_epoch_of_sentences_needs_few_sizes():
    lengths, found, real, packed = torch.tensor(fitted_sentence_lengths()), set(), 0, 0
    for rows in lengths.split(32):
        shape = sizes.round_shape({"attention_mask": int(rows.max())}, packs=True)
        found.add((*shape.values(), limit := sizes.round_tokens(int(rows.sum()))))
        real, packed = real + int(rows.sum()), packed + limit
    assert len(found) <= 12
    assert real <= packed <= 1.1 * real


@pytest.mark.gpu
@pytest.mark.parametrize(("make", "labels"), MODELS.values(), ids=MODELS)
def test_on_a_card(backend, make, labels):
    batches = [batch(lengths, labels) for lengths in ((30, 4, 7), (29, 9, 4), (1, 5, 8))]
    step = assert_trains_as_the_loop(make().cuda(), batches, tolerance=1e-3)
    assert step.graph_count == 1
    step = step_of(make().cuda(), HALF, adamw)
    for inputs in batches * 2:
        step(**inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(**batches[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
