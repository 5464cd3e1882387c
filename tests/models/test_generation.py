from itertools import product

import pytest
import torch
import torch.nn.functional as F

from fastformer.blocks.layout import Layout
from fastformer.models.transformer.cache import CachedDecoder
from tests.models.test_transformer import SOURCE, small


@pytest.fixture(scope="module", params=[False, True], ids=["post-norm", "pre-norm"])
def copier(request):
    """Half-trained to copy, so that outputs depend on the source and end at different lengths."""
    model = small(norm_first=request.param)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(40):
        ids = sentences(32)
        model(ids, ids != 0, labels=ids.where(ids != 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def sentences(count):
    past_end = torch.arange(7) - torch.randint(1, 7, (count, 1))
    return torch.randint(3, 11, (count, 7)).where(past_end < 0, 2 * (past_end == 0))


def unpadded(rows):
    return [row[row != 0].tolist() for row in rows]


def test_greedy_search_takes_the_likeliest_token(copier):
    source = sentences(6)
    outputs = copier.generate(source)
    assert len(set(map(len, unpadded(outputs)))) > 1
    assert outputs[:, -1].any()
    logits = copier(source, source != 0, outputs[:, :-1]).logits
    chosen = outputs[:, 1:]
    assert torch.equal((logits[..., 2:].argmax(2) + 2)[chosen != 0], chosen[chosen != 0])
    assert all(row[0] == 1 and row.index(2) == len(row) - 1 for row in unpadded(outputs))


@pytest.mark.parametrize("beams", [1, 3])
def test_neither_the_cache_nor_the_batch_changes_a_result(copier, beams):
    source = sentences(5)
    outputs = copier.generate(source, num_beams=beams)
    assert torch.equal(outputs, copier.generate(source, num_beams=beams, use_cache=False))
    alone = [copier.generate(row[row != 0][None], num_beams=beams)[0] for row in source]
    assert unpadded(outputs) == unpadded(alone)


@torch.no_grad()
def test_cached_logits_equal_the_training_path_as_the_cache_grows():
    model, target = small().eval(), torch.randint(1, 11, (3, 35))
    source = Layout.packed(SOURCE != 0)
    decoder = CachedDecoder(model, model._encode(SOURCE, source), source)
    steps = [decoder.next_logits(target[:, : length + 1]) for length in range(35)]
    torch.testing.assert_close(torch.stack(steps, 1), model(SOURCE, SOURCE != 0, target).logits)


@pytest.mark.parametrize("penalty", [0.0, 1.0, 3.0])
def test_a_beam_that_holds_everything_finds_the_best(copier, penalty):
    words = range(3, 11)
    rows = [(2, -100, -100), *((w, 2, -100) for w in words), *product(words, words, range(2, 11))]
    labels, source = torch.tensor(rows), sentences(3)
    outputs = copier.generate(source, num_beams=600, max_new_tokens=3, length_penalty=penalty)
    for ids, output in zip(source, unpadded(outputs), strict=True):
        logits = copier(ids[ids != 0].expand(len(labels), -1), labels=labels).logits
        losses = F.cross_entropy(logits.mT, labels, reduction="none").sum(1)
        best = labels[(losses / (labels >= 0).sum(1) ** penalty).argmin()]
        assert output == [1, *best[best >= 0].tolist()]


def test_length_limits(copier):
    assert copier.generate(SOURCE, num_beams=2, max_new_tokens=1).shape == (3, 2)
    long = copier.generate(SOURCE[1:2], min_new_tokens=70, max_new_tokens=70)
    assert long.shape == (1, 71)
    assert (long[:, 1:] > 2).all()
    assert copier.generate(SOURCE[:0]).shape == (0, 1)


def test_the_default_limit_follows_each_source():
    model = small()
    model.decoder.layers[-1].feed_forward_norm.bias.data = -50 * model.embedding.weight.data[2]
    assert [len(row) - 1 for row in unpadded(model.generate(SOURCE))] == [60, 54, 58]


def test_dropout_is_off_and_the_mode_comes_back():
    model = small(dropout=0.5)
    model.encoder.eval()
    expected = small().generate(SOURCE, max_new_tokens=6)
    assert torch.equal(model.generate(SOURCE, max_new_tokens=6), expected)
    assert model.decoder.training
    assert not model.encoder.training


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 0},
        {"max_new_tokens": 0},
        {"max_new_tokens": 2, "min_new_tokens": 3},
        {"length_penalty": float("nan")},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        small().generate(SOURCE, **options)
