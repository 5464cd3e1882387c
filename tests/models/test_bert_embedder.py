"""The embedder, and the tokenizer beneath it."""

import json

import pytest
import torch

from fastformer.models import BertEmbedder
from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.tokenizer import WordPieces
from tests import manual
from tests.huggingface.models import transformers
from tests.models.berts import VOCABULARY, build, save_with_tokenizer
from tests.nn.twins import assert_near

TEXTS = ["The cats sat, not Anna!", "", "dogs"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(build(), tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def embedder(folder):
    return BertEmbedder.from_pretrained(folder, batch_size=2)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({}, lambda h: h[2]),
        ({"layers": 0}, lambda h: h[0]),
        ({"layers": [-1, -2]}, lambda h: (h[1] + h[2]) / 2),
        ({"layers": range(3), "combine": "sum"}, sum),
        ({"layers": (2, 0), "combine": "concat"}, lambda h: torch.cat((h[2], h[0]), -1)),
    ],
)
def test_vectors_are_transformers_hidden_states(folder, embedder, options, formula):
    model = transformers.BertModel.from_pretrained(folder)
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    inputs = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    expected = [formula(model(**x, output_hidden_states=True).hidden_states)[0] for x in inputs]
    for found, x, vectors in zip(embedder.tokens(TEXTS, **options), inputs, expected, strict=True):
        assert found.units == x.tokens()
        assert_near(found.vectors, vectors)
    assert_near(embedder.sentences(TEXTS, **options), torch.stack([v.mean(0) for v in expected]))
    first_tokens = embedder.sentences(TEXTS, pooling="cls", **options)
    assert_near(first_tokens, torch.stack([v[0] for v in expected]))
    words, empty, _ = embedder.words(TEXTS, **options)
    assert words.units == ["The", "cats", "sat", ",", "not", "Anna", "!"]
    assert_near(words.vectors[1], expected[0][2:4].mean(0))
    assert_near(words.vectors[2:], expected[0][4:-1])
    assert empty.vectors.shape == (0, expected[0].shape[1])


def test_the_manuals_examples_run_with_a_small_model_for_the_download(tmp_path, monkeypatch):
    model = build(vocab_size=3000, num_hidden_layers=4)
    save_with_tokenizer(model, tmp_path / "google-bert" / "bert-base-uncased")
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="no weights for classifier"):
        names = manual.run_blocks("docs/bert.md")
    assert (names["sentences"].shape, names["vectors"].shape) == ((2, 16), (7, 4 * 16))


def test_words_already_split(embedder):
    (words,), (tokens,) = embedder.words([["sat,", "\u200b", "a"]]), embedder.tokens(["sat, a"])
    assert words.units == ["sat,", "\u200b", "a"]
    expected = tokens.vectors[1:3].mean(0), torch.zeros(16), tokens.vectors[3]
    assert_near(words.vectors, torch.stack(expected))


def test_long_texts_are_truncated_and_counted(embedder):
    with pytest.warns(UserWarning, match="1 of 2 texts truncated to 16 tokens"):
        long, _ = embedder.words(["a " + "cats " * 20, "a " * 14])
    assert long.units == ["a"] + ["cats"] * 7
    assert len(long.vectors) == 8


def test_no_texts(embedder):
    assert embedder.sentences([], layers=[1, 2], combine="concat").shape == (0, 32)
    assert embedder.words([]) == embedder.tokens([]) == []


@pytest.mark.parametrize(
    "options", [{"layers": 3}, {"layers": []}, {"combine": "max"}, {"pooling": "max"}]
)
def test_bad_options_are_named(embedder, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must"):
        embedder.sentences(TEXTS, **options)


def test_a_string_is_not_taken_for_its_letters(embedder):
    with pytest.raises(TypeError, match=r"pass \[text\]"):
        embedder.sentences("the cat")


@pytest.mark.parametrize("limit", [8, 9])
def test_pairs_are_cut_and_padded_as_transformers_does(folder, limit):
    pairs = [("a " * m, "cat " * n) for m in (1, 3, 4, 7) for n in (1, 3, 4, 7)]
    ours = WordPieces.load(Source(folder))
    rows = [ours.row(*ours.encode(pair), limit) for pair in pairs]
    theirs = transformers.BertTokenizer.from_pretrained(folder)
    expected = theirs(pairs, padding=True, truncation=True, max_length=limit)
    actual = ours.inputs(rows, torch.device("cpu"))
    assert {name: tensor.long().tolist() for name, tensor in actual.items()} == dict(expected)
    assert [row.truncated for row in rows] == [len(f"{a}{b}".split()) > limit - 3 for a, b in pairs]


def test_a_cased_vocabulary_file_stays_cased(tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join([*VOCABULARY, "Été"]), "utf-8")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    tokenizer, expected = WordPieces.load(Source(tmp_path)), [len(VOCABULARY), 1, 4]
    assert tokenizer.encode(["Été The [MASK]"]) == [expected]
    (tmp_path / "vocab.txt").unlink()
    tokenizer.save(tmp_path, 16)
    theirs = transformers.BertTokenizer.from_pretrained(tmp_path)
    assert theirs("Été The [MASK]")["input_ids"] == [2, *expected, 3]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "neither tokenizer.json nor vocab.txt"),
        ({"tokenizer.json": "{}"}, "is not a tokenizer"),
        ({"vocab.txt": "[PAD]\n[UNK]\n<s>"}, r"has no \[CLS\]"),
        ({"vocab.txt": "", "tokenizer_config.json": '{"tokenizer_class": "X"}'}, "needs a X"),
    ],
)
def test_unusable_tokenizers(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises((OSError, ValueError), match=message):
        WordPieces.load(Source(tmp_path))
