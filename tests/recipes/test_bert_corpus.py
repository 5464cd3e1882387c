from collections import Counter

import pytest

from fastformer.models.bert.tokenizer import SPECIAL_TOKENS, WordPieces
from fastformer.recipes.bert.corpus import Corpus

DOCUMENTS, SENTENCES, WORDS, LIMIT = 20, 12, 10, 43
NAMES = [f"w{n}" for n in range(DOCUMENTS * SENTENCES * WORDS)]  # each occurs once, in order
LINES = [" ".join(NAMES[start : start + WORDS]) for start in range(0, len(NAMES), WORDS)]
TOKENIZER = WordPieces.of_vocabulary([*SPECIAL_TOKENS, *NAMES])


@pytest.fixture(scope="module")
def corpus():
    lines = [x for n, line in enumerate(LINES) for x in ["", " "] * (n % SENTENCES == 0) + [line]]
    return Corpus("text", lines, TOKENIZER, LIMIT)


def test_half_of_the_second_parts_follow_and_half_are_from_another_document(corpus):
    pairs = [pair for epoch in range(20) for pair in corpus.pairs(str(epoch))]
    for first, second, is_random, _ in pairs:
        ends = [n // (SENTENCES * WORDS) for n in (first[0], first[-1], second[0], second[-1])]
        assert (ends[0], ends[2]) == (ends[1], ends[3])
        assert (ends[0] != ends[2]) if is_random else (second.start == first.stop)
        assert second.start % WORDS == second.stop % WORDS == 0  # a cut would give the answer away
    assert max(pair.length for pair in pairs) == LIMIT
    assert sum(pair.is_random for pair in pairs) / len(pairs) == pytest.approx(0.5, abs=0.05)


def test_masking_is_15_percent_then_80_10_10(corpus):
    fates = Counter()
    for pair in (pair for epoch in range(20) for pair in corpus.pairs(str(epoch))):
        row, labels = corpus.masked_row(pair)
        first, second = ([n + len(SPECIAL_TOKENS) for n in span] for span in pair[:2])
        for shown, label, true in zip(row.ids, labels, [2, *first, 3, *second, 3], strict=True):
            if label == -100:
                assert shown == true
                fates["left"] += true > 4
            else:
                assert label == true > 4
                assert shown >= 4
                fates["mask" if shown == 4 else "kept" if shown == true else "random"] += 1
    chosen = fates.total() - fates["left"]
    assert chosen / fates.total() == pytest.approx(0.15, abs=0.01)
    shares = [fates[fate] / chosen for fate in ("mask", "random", "kept")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.015)


def test_each_epoch_has_its_own_masks_and_repeats_them(corpus):
    first, again, second = ([corpus.masked_row(p) for p in corpus.pairs(seed)] for seed in "aab")
    assert first == again
    assert all(one != other for one, other in zip(first, second, strict=True))


@pytest.mark.parametrize("lines", [[" ".join(NAMES[:41])], ["w0", "w1"], ["w0", "", "w1 w2"]])
def test_long_lines_and_tiny_documents_lose_nothing(lines):
    corpus = Corpus("text", lines, TOKENIZER, 23)
    pairs = [pair for epoch in range(30) for pair in corpus.pairs(str(epoch))]
    assert {n for pair in pairs for n in (*pair.first, *pair.second)} == set(range(len(corpus.ids)))
    assert len(corpus.ids) == len(" ".join(lines).split())
    assert corpus.long_lines == (len(lines) == 1)
    for pair in pairs:
        assert len(corpus.masked_row(pair)[0].ids) == pair.length <= 23
        assert pair.first
        assert pair.second
