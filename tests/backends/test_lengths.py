"""Which calls count as short, and what the small tiles save on sentences."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastformer.backends.interface import Case, Kind
from fastformer.backends.lengths import are_short, typical_length
from fastformer.backends.reference import attention
from fastformer.backends.trials import Trial
from fastformer.bench.lengths import fitted_sentence_lengths

scores = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/useful_scores.py"))
)


@pytest.mark.parametrize(
    ("rows", "sequences", "longest", "expected"),
    [
        pytest.param(425, 32, 0, 14, id="no-hint"),
        pytest.param(425, 32, 40, 14, id="sentences"),
        pytest.param(640, 32, 512, 20, id="padded-to-the-models-limit"),
        pytest.param(425, 32, 10**6, 14, id="a-loose-bound"),
        pytest.param(8192, 32, 40, 40, id="a-buffer-that-is-mostly-unused"),
        pytest.param(9000, 1000, 4000, 4000, id="one-document-among-words"),
        pytest.param(5, 0, 0, 5, id="no-sequence"),
    ],
)
def test_the_typical_length(rows, sequences, longest, expected):
    assert typical_length(rows, sequences, longest) == expected


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("features", [(), ("packed",)], ids=["dense", "packed"])
def test_the_first_use_check_meets_the_tiles_of_its_case(features, short):
    trial = Trial(None, Kind("attention", torch.device("cpu"), torch.float32, 8, features))
    inputs, _ = attention._example(trial, Case(short, True, ()))
    assert are_short(inputs) == short


def test_partial_tiles_count_whole_and_padded_keys_do_not_count():
    assert scores.computed_scores([33, 5], True, 16, 32) == (3 * 2 + 1) * 512
    assert scores.computed_scores([33, 5], False, 16, 32) == (3 * 2 + 3) * 512


@pytest.mark.parametrize("card", scores.CARDS)
def test_a_fifth_of_the_scores_are_useful_on_packed_sentences(card):
    sentences = fitted_sentence_lengths(3200)
    batches = [sentences[start : start + 32] for start in range(0, 3200, 32)]
    shapes = [scores.CARDS[card](64, scores.is_short(batch, True)) for batch in batches]
    assert min(scores.useful_shares(batches, True, shapes)) >= 0.2
