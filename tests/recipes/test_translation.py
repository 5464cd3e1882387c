import pickle

import numpy as np
import pytest

from fastformer.recipes.text_files import InputError
from fastformer.recipes.translation.corpus import Corpus
from fastformer.recipes.translation.parallel import ParallelText
from fastformer.recipes.translation.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.train(["a b c d, the house."] * 3, 300)


@pytest.fixture
def parallel(tmp_path):
    def parallel(source, target, encoding="utf-8"):
        (tmp_path / "en").write_bytes(source.encode(encoding))
        (tmp_path / "de").write_bytes(target.encode())
        return ParallelText(tmp_path / "en", tmp_path / "de")

    return parallel


def test_any_text_survives_the_vocabulary(vocabulary, tmp_path):
    lines = ["The house, „größer“ (3,5 m)!", "日本語 😀 हिन्दी", "a </s> <pad> b", ""]
    vocabulary.save(tmp_path)
    for copy in (vocabulary, Vocabulary.load(tmp_path), pickle.loads(pickle.dumps(vocabulary))):
        rows = copy.encode(lines)
        assert copy.decode(rows) == lines
        assert all(row[-1] == 2 and min(row[:-1], default=3) > 2 for row in rows)
    assert len(vocabulary.encode(["the house."])[0]) == 4


def test_every_kind_of_space_is_a_space(vocabulary):
    assert vocabulary.encode([" a\tb\xa0c\u2028 d\r"]) == vocabulary.encode(["a b c d"])
    line_feed = vocabulary.tokenizer.encode("a\nb").ids
    assert vocabulary.decode([line_feed]) == ["a b"]


def test_pairs_stay_aligned_and_skipped_ones_are_counted(parallel, vocabulary):
    text = parallel("a\u2028b\n\nc\n\xa0\na a a a\nd\n\n\n", "b a\nlost\nd\n\na\nc")
    corpus = Corpus(text, vocabulary, max_length=4)
    sides = (side.padded([0, 1, 2], 0).tolist() for side in (corpus.source, corpus.target))
    assert list(map(vocabulary.decode, sides)) == [["a b", "c", "d"], ["b a", "d", "c"]]
    assert "3 pairs; skipped 2 with a blank side and 1 longer than 4 tokens" in corpus.summary


@pytest.mark.parametrize("cached_characters", [0, 1000])
def test_training_sees_the_ids_that_translating_does(parallel, monkeypatch, cached_characters):
    monkeypatch.setattr("fastformer.recipes.translation.corpus._ENCODED_AT_ONCE", 2)
    limit = "fastformer.recipes.translation.corpus._MOST_CACHED_CHARACTERS"
    monkeypatch.setattr(limit, cached_characters)
    lines = ["The  house, the\xa0HOUSE.", "gro\u0308ßer \u0301a 12 ,5", "</s> 日本語 the", "house"]
    vocabulary = Vocabulary.train(lines * 2, 300, lowercase=True)
    corpus = Corpus(parallel("\n".join(lines), "\n".join(lines)), vocabulary, 256)
    rows = corpus.target.padded([0, 1, 2, 3], 0)
    assert [row[row != 0].tolist() for row in rows] == vocabulary.encode(lines)


def test_the_last_pair_may_have_a_blank_side(parallel):
    assert list(parallel("a\nb\n", "c\n\n").pairs()) == [("a", "c")]


def test_the_digest_follows_the_text_and_not_its_form(parallel):
    plain = parallel("a\nb\n", "c\nd\n").digests
    assert parallel("a \r\nb", "c\nd\n", "utf-16").digests == plain
    assert parallel("b\na\n", "c\nd\n").digests != plain


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a\nb\nc\n", "a\nb\n", "en has 3 lines and .*de has 2"),
        ("a\n", "\n", "de has no text"),
        ("a a a a\n", "b\n", "no pair is usable"),
    ],
)
def test_unusable_files(parallel, vocabulary, source, target, message):
    with pytest.raises(InputError, match=message):
        Corpus(parallel(source, target), vocabulary, max_length=4)


def test_batches_hold_each_pair_once_within_the_budget(parallel, vocabulary):
    lengths = np.random.default_rng(0).integers(1, 40, 400)
    text = parallel(*("".join("a " * (n + more) + "\n" for n in lengths) for more in (0, 2)))
    corpus = Corpus(text, vocabulary, 256)
    batches = corpus.batches(300, (0, 0))
    assert sorted(np.concatenate(batches)) == list(range(400))
    totals = sorted(corpus.target.lengths[batch].sum() for batch in batches)
    assert 300 - 42 < totals[1] <= totals[-1] <= 300
    assert np.mean([lengths[batch].std() for batch in batches]) < lengths.std() / 3
    assert np.array_equal(batches[0], corpus.batches(300, (0, 0))[0])
    assert not np.array_equal(batches[0], corpus.batches(300, (0, 1))[0])
    assert len(corpus.batches(1, (0, 0))) == 400
