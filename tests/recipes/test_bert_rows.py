"""Long texts give the rows that they would whole, in bounded memory."""

import random
import tracemalloc
from array import array

import pytest

from fastformer.models.bert.tokenizer import SPAN, WordPieces
from fastformer.recipes.bert import common, metrics
from fastformer.recipes.bert.corpus import Corpus
from fastformer.recipes.bert.rows import Rows, rows_of_texts, rows_of_words
from fastformer.recipes.blocks import text_blocks
from fastformer.recipes.headers import Columns
from fastformer.recipes.tables import stream_table
from fastformer.recipes.text_files import Reading
from tests.models.berts import VOCABULARY

TOKENIZER = WordPieces.of_vocabulary(VOCABULARY)
PARTS = [
    "cats",
    "dog",
    "very,good",
    "  ",
    "\t",
    "\n",
    "\x85",
    "é",
    "[SEP]",
    "猫猫",
    "z" * 150,
    " " * 99,
]


def whole(text):
    return TOKENIZER.backend.encode(text, add_special_tokens=False).ids


def test_spans_change_no_row():
    draw = random.Random(0)
    for _ in range(200):
        texts = [
            " ".join(draw.choices(PARTS, k=draw.randrange(60))) for _ in range(draw.choice([1, 2]))
        ]
        limit, second = draw.randrange(5, 30), whole(texts[1]) if texts[1:] else None
        expected = TOKENIZER.row(whole(texts[0]), second, limit)
        assert rows_of_texts(TOKENIZER, [texts], limit) == [expected]
    text = " ".join(draw.choices(PARTS, k=3000))
    assert TOKENIZER.encode([text, "", "猫" * 3 * SPAN]) == [whole(text), [], [1] * 3 * SPAN]


class Meter:
    """A tokenizer's back end, which notes the characters of each call."""

    def __init__(self):
        self.calls = []

    def encode_batch_fast(self, texts, **options):
        self.calls.append(sum(map(len, texts)))
        return TOKENIZER.backend.encode_batch_fast(texts, **options)

    def encode(self, words, **options):
        self.calls.append(sum(map(len, words)))
        return TOKENIZER.backend.encode(words, **options)


@pytest.mark.parametrize(
    "text", ["a cat sat " * 40_000, "cat," * 100_000], ids=["words", "no space"]
)
def test_the_library_never_sees_all_of_a_long_line(text):
    tokenizer = WordPieces.of_vocabulary(VOCABULARY)
    tokenizer.backend = meter = Meter()
    assert rows_of_texts(tokenizer, [[text]], 16)[0].truncated
    assert sum(meter.calls) < 2 * SPAN
    assert len(Corpus("text", [text], tokenizer, 16).ids) >= 120_000
    assert sum(len(spans) for _, spans in rows_of_words(tokenizer, text.split(), 16)) == len(
        text.split()
    )
    assert max(meter.calls) <= 2 * SPAN


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("text,label\n", '"%s",1\n'),
        ("text\tlabel\n", "%s\t1\n"),
        ("", '{"text": "%s", "label": 1}\n'),
    ],
)
def test_a_table_s_text_is_not_held(tmp_path, header, row):
    (path := tmp_path / "table").write_text(header + row % ("a cat sat " * 1000) * 1500)
    next(stream_table(path, Columns(), Reading()))  # imports
    tracemalloc.start()
    try:
        rows = Rows(TOKENIZER)
        records = stream_table(path, Columns(), Reading())
        for block in text_blocks(records, lambda record: len(record.texts[0])):
            for found in rows_of_texts(TOKENIZER, [record.texts for record in block], 16):
                rows.append(found)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows) == 1500
    assert peak < path.stat().st_size / 2


def test_batches_have_the_order_that_stored_runs_began_with():
    order = random.Random("order 3 1").sample(range(100), 100)
    batches = common.shuffled_batches(array("i", range(100)), 32, 3, 1)
    assert [example for batch in batches for example in batch] == order


def test_glue_s_metrics():
    true, given = [1, 1, 1, 0, 0], [1, 1, 0, 0, 0]
    names = ["accuracy", "f1", "macro_f1", "matthews"]
    expected = dict(zip(names, [80, 80, 80, 100 * 4 / 6], strict=True))
    assert metrics.score(names, true, given) == pytest.approx(expected)
    assert metrics.score(["f1"], [0, 0, 1], [0, 1, 1], positive=0) == pytest.approx({"f1": 200 / 3})
    assert metrics.score(["f1"], [0, 0, 0, 1], [0, 0, 1, 1]) == pytest.approx({"f1": 200 / 3})
    names = ["pearson", "spearman"]
    expected = {"pearson": 100 * 8 / (2 * 98 / 3) ** 0.5, "spearman": 100}
    assert metrics.score(names, [1, 2, 3], [1, 4, 9]) == pytest.approx(expected)
    for constant in ([2], [2, 2, 2]):
        assert metrics.score(names, constant, constant) == {"pearson": 0, "spearman": 0}
