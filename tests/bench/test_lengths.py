from statistics import fmean

import pytest

from fastformer.bench import lengths

FITTED = lengths.fitted_sentence_lengths()


def test_uniform_lengths_span_the_upper_three_quarters():
    assert sorted(lengths.uniform_lengths(4, 512)) == [176, 272, 368, 464]
    assert lengths.uniform_lengths(1, 2048) == (1280,)


def test_three_batches_have_the_tokens_and_padding_of_sst2():
    batches = lengths.typical_batches(FITTED, 32, 3, by_length=False)
    assert [len(batch) for batch in batches] == [32] * 3
    assert fmean(map(fmean, batches)) == pytest.approx(13.32, rel=0.01)
    assert fmean(map(max, batches)) == pytest.approx(39.9, rel=0.015)


def test_sorted_batches_have_the_same_tokens_and_no_padding():
    batches = lengths.typical_batches(FITTED, 32, 3, by_length=True)
    assert fmean(map(fmean, batches)) == pytest.approx(13.32, rel=0.03)
    assert fmean(map(max, batches)) == pytest.approx(13.32, rel=0.03)


@pytest.mark.parametrize(
    ("by_length", "real", "padded"),
    [(False, (15.0, 15.4), (32.7, 35.2)), (True, (15.0, 15.4), (15.0, 16.9))],
)
def test_a_batch_of_pairs_has_the_tokens_and_padding_of_multi30k(by_length, real, padded):
    sides = lengths.typical_pairs(lengths.fitted_pair_lengths(), 128, by_length)
    assert [len(side) for side in sides] == [128, 128]
    assert tuple(map(fmean, sides)) == pytest.approx(real, rel=0.02)
    assert tuple(map(max, sides)) == pytest.approx(padded, abs=1)
