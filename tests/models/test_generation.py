from itertools import product

import pytest
import torch
import torch.nn.functional as F

from fastformer.blocks.layout import Layout
from fastformer.models.transformer.cache import CachedDecoder
from fastformer.models.transformer.sampling import Sampling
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


def scores_of(model, source, outputs, penalty=1.0):
    labels = outputs[:, 1:].where(outputs[:, 1:] != 0, -100)
    logits = model(source, source != 0, labels=labels).logits
    losses = F.cross_entropy(logits.mT, labels, reduction="none").sum(1)
    return -losses / (labels >= 0).sum(1) ** penalty


def test_the_n_best_of_a_beam_that_holds_everything(copier):
    words, source = range(3, 11), sentences(2)
    rows = [(2, 0, 0), *((w, 2, 0) for w in words), *product(words, words, range(2, 11))]
    every = F.pad(torch.tensor(rows), (1, 0), value=1)
    found = copier.generate(
        source,
        num_beams=600,
        max_new_tokens=3,
        num_return_sequences=5,
        return_dict_in_generate=True,
    )
    for index, ids in enumerate(source):
        scores, order = scores_of(copier, ids.expand(len(every), -1), every).topk(5)
        own = slice(5 * index, 5 * index + 5)
        assert unpadded(found.sequences[own]) == unpadded(every[order])
        torch.testing.assert_close(found.sequences_scores[own], scores)


@pytest.mark.parametrize("use_cache", [True, False])
def test_samples_repeat_by_seed_and_carry_their_scores(copier, use_cache):
    source = sentences(4)
    first, again, other = (
        copier.generate(
            source,
            do_sample=True,
            temperature=1.5,
            num_return_sequences=3,
            length_penalty=0.5,
            use_cache=use_cache,
            generator=torch.Generator().manual_seed(seed),
            return_dict_in_generate=True,
        )
        for seed in (0, 0, 1)
    )
    assert unpadded(first.sequences) == unpadded(again.sequences) != unpadded(other.sequences)
    scores = scores_of(copier, source.repeat_interleave(3, 0), first.sequences, 0.5)
    torch.testing.assert_close(first.sequences_scores, scores)
    assert (scores.view(4, 3).diff() <= 1e-5).all()


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-30}])
def test_the_narrowest_sampling_is_greedy(copier, narrow):
    source = sentences(5)
    assert torch.equal(copier.generate(source, do_sample=True, **narrow), copier.generate(source))


@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.25]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_how_often_each_token_is_drawn(filters, weights):
    sampling = Sampling(**filters, generator=torch.Generator().manual_seed(0))
    drawn = sampling.draw(torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log(), 20_000)
    shares, expected = drawn[0].bincount(minlength=4) / 20_000, torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, expected, atol=0.01, rtol=0)
    assert torch.equal(shares == 0, expected == 0)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}])
def test_only_allowed_tokens_are_written(copier, options):
    wanted = torch.tensor([[4, 2, 2, 2], [9, 8, 7, 2]])

    def allowed(rows, prefixes):
        return F.one_hot(wanted[rows, prefixes.shape[1] - 1], 11).bool()

    found = copier.generate(
        sentences(2), allowed_tokens=allowed, return_dict_in_generate=True, **options
    )
    assert unpadded(found.sequences) == [[1, 4, 2], [1, 9, 8, 7, 2]]
    assert not found.sequences_scores.any()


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
        {"num_return_sequences": 3, "num_beams": 2},
        {"num_return_sequences": 0},
        {"temperature": 0.5},
        {"temperature": 0, "do_sample": True},
        {"top_p": 1.5, "do_sample": True},
        {"top_k": -1, "do_sample": True},
        {"num_beams": 2, "do_sample": True},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        small().generate(SOURCE, **options)
