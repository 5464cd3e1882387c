import argparse
import json

import pytest

from fastformer.bench import catalog
from fastformer.bench.translation import TransformerStep
from fastformer.cli import bench_data
from fastformer.cli.options import UsageError
from fastformer.models import TransformerConfig

TABLE = "sentence\tlabel\n" + "a \t0\na films \t1\n" * 64


def arguments(**given):
    return argparse.Namespace(**{"quick": False, "tokenizer": "unused"} | given)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "film", "##s"]
    folder = tmp_path_factory.mktemp("tokenizer")
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE.replace("\n", "\r\n").title(), "utf-16"),
        ("index\tsentence\n" + "0\ta\n1\ta films\n" * 64, "utf-8-sig"),
    ],
    ids=["clean", "windows", "second column"],
)
def test_sentences_are_counted_by_the_tokenizer(tmp_path, tokenizer, text, encoding):
    (tmp_path / "sst2").mkdir()
    (tmp_path / "sst2/train.tsv").write_bytes(text.encode(encoding))
    for folder in (tmp_path, tmp_path / "sst2"):
        assert bench_data.sentences(arguments(data=folder, tokenizer=tokenizer)) == (3, 5) * 64


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("text\n" * 200, "header"),
        ("sentence\na\n", "1 sentences"),
        ("sentence\tlabel\n" + "\t1\n" * 200, "0 sentences"),
    ],
    ids=["empty", "no header", "short", "empty column"],
)
def test_a_bad_table_is_refused(tmp_path, text, cause):
    (tmp_path / "train.tsv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        bench_data.sentences(arguments(data=tmp_path))


@pytest.fixture
def parallel_text(tmp_path):
    pytest.importorskip("tokenizers")

    def write(source, target):
        (tmp_path / "en").write_text(source, encoding="utf-8")
        (tmp_path / "de").write_text(target, encoding="utf-16")
        return arguments(source=tmp_path / "en", target=tmp_path / "de")

    return write


def test_pairs_are_counted_with_their_end_tokens(parallel_text):
    files = parallel_text("a dog\n\ndogs run far\n" * 64, "Hund\nallein\nHunde\u2028laufen\n" * 64)
    assert bench_data.pairs(files) == ((3, 2), (4, 3)) * 64


@pytest.mark.parametrize(("targets", "cause"), [(5, "5 usable pairs"), (6, "5 lines and .* has 6")])
def test_bad_parallel_text_is_refused(parallel_text, targets, cause):
    with pytest.raises(UsageError, match=cause):
        bench_data.pairs(parallel_text("a\n" * 5, "b\n" * targets))


def test_the_files_reach_the_step_and_the_report_says_so(run, parallel_text, monkeypatch):
    config = TransformerConfig.preset("tiny", vocab_size=9, d_model=8, dim_feedforward=8)

    def only_a_tiny_step(dtype, on_gpu, sentences, pairs):
        yield TransformerStep("random", dtype, 2, pairs, config=config)

    monkeypatch.setattr(catalog, "_models", only_a_tiny_step)
    files = parallel_text("a dog\n" * 128, "Hund\n" * 128)
    options = ("--device=cpu", "--dtype=fp32", "--seconds=0", "--json", "transformer_step")
    status, out, _ = run("bench", f"--source={files.source}", f"--target={files.target}", *options)
    report = json.loads(out)
    assert status == 0
    assert report["machine"]["pair_lengths"] == "read from --source and --target"
    assert report["results"][0]["remark"].startswith("3.0 + 2.0 real tokens a pair")
