"""Where train-translation takes its text and its model from, and what translate refuses."""

# ruff: noqa: F811 (the fixture is imported)

import json
import shutil
from pathlib import Path

import pytest
import torch

from fastformer.models import Transformer, folders
from tests.cli.training import assert_refused, command, stored  # noqa: F401

SIZES = {"d_model": 8, "nhead": 2, "dim_feedforward": 12, "num_encoder_layers": 1}
SIZES |= {"num_decoder_layers": 1, "vocab_size": 270}
NEW = "train-translation --config sizes.json --max-steps 1"
FILES = "--source en.txt --target de.txt"
PAIRS = "Go, go, go.\tGeh.\nRun!\tLauf!\n"


@pytest.fixture
def train(command):
    """Makes the run `first`, from two files."""
    files = {"en_txt": "Go, go, go.\nRun!\n", "de_txt": "Geh.\nLauf!\n"}
    assert command(f"{NEW} {FILES} --out first", sizes_json=json.dumps(SIZES), **files)[0] == 0
    return command


def test_sizes_of_one_s_own(train):
    config = stored("first/config.json")
    assert config["vocab_size"] <= 270
    assert config | SIZES == config | {"vocab_size": 270}
    shutil.copy("first/config.json", "sizes.json")
    assert train(f"{NEW} {FILES} --out second --dropout 0.3")[0] == 0
    assert stored("second/config.json") == config | {"dropout": 0.3}
    for sizes, message in (
        ({"hidden_size": 8}, "'hidden_size' is not one of vocab_size, d_model"),
        ({"d_model": 9}, "must divide d_model"),
        ({"eos_token_id": 5}, "eos_token_id is 2"),
        ({"vocab_size": 9}, "at least 259"),
    ):
        result = train(f"{NEW} {FILES} --out out", sizes_json=json.dumps(sizes))
        assert_refused(result, "sizes.json", message)


def test_starting_from_a_trained_model(train):
    line = "train-translation --model first --train x.tsv --out out --learning-rate 1e-4 --resume"
    assert_refused(
        train(f"{line} --vocab-size 300", x_tsv="Stop.\tHalt."), "leave out --vocab-size"
    )
    assert train(f"{line} --max-steps 1 --dropout 0")[0] == 0
    assert Path("out/tokenizer.json").read_bytes() == Path("first/tokenizer.json").read_bytes()
    assert stored("out/config.json") == stored("first/config.json") | {"dropout": 0}
    before, after = (folders.read_tensors(Path(n, folders.WEIGHTS)) for n in ("first", "out"))
    moved = max((after[name] - before[name]).abs().max() for name in before)
    assert moved == pytest.approx(1e-4, rel=0.01)  # Adam's first step
    shutil.rmtree("first")
    assert "Resuming" in train(f"{line} --max-steps 2 --dropout 0")[2]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("x.tsv", PAIRS, ""),
        ("x.tsv", PAIRS.replace("\n", "\t\n"), ""),
        ("x.txt", PAIRS.replace("\n", "\tCC-BY\n"), "--source-column 1 --target-column 2"),
        ("x.csv", 'target,source\nGeh.,"Go, go, go."\nLauf!,Run!\n', ""),
        ("x.csv", '"Go, go, go.",Geh.\nRun!,Lauf!\n', ""),
        ("x.tsv", f"en\tde\n{PAIRS}", "--source-column en --target-column de"),
        ("x.jsonl", '{"src": "Go, go, go.", "tgt": "Geh."}\n{"src": "Run!", "tgt": "Lauf!"}', ""),
    ],
)
def test_two_columns_train_as_two_files_do(train, name, text, options):
    Path(name).write_text(text)
    assert train(f"{NEW} --train {name} {options} --out out")[0] == 0
    assert stored("out/run.json")["crc32"] == stored("first/run.json")["crc32"]


def test_files_that_would_be_misread_are_named(train):
    line = f"{NEW} --out out"
    assert_refused(train(f"{line} --source x.tsv --target x.tsv", x_tsv=PAIRS), "same", "--train")
    assert_refused(train(f"{line} --train y.tsv", y_tsv="1\tGo.\tGeh.\n"), "--source-column")
    assert_refused(train(f"{line} --train y.tsv", y_tsv=f"{PAIRS}Stop.\n"), "line 3", "--skip-bad")
    assert_refused(train(f"{line} --train x.tsv {FILES}"), "either")
    assert_refused(train(line), "either")
    assert "skipped 1 bad rows" in train(f"{line} --train y.tsv --skip-bad-rows")[2]
    assert "learns to copy" in train(f"{NEW} --source en.txt --target en.txt --out copier")[2]
    assert "seems to have columns" in train("translate first x.tsv --max-new-tokens 1")[2]


def test_a_legacy_encoding(train):
    line, text = f"{NEW} --source en.txt --target x.txt", "Süß.\nÄrger!\n"
    assert train(f"{line} --out utf", x_txt=text)[0] == 0
    assert train(f"{line} --out out --encoding latin-1", x_txt=text.encode("latin-1"))[0] == 0
    assert stored("out/run.json")["identity"] == stored("utf/run.json")["identity"]
    assert train("translate out x.txt --encoding latin-1 --max-new-tokens 1")[1].count("\n") == 2


def test_skipped_pairs_are_not_translated(train, monkeypatch):
    lengths, generate = [], Transformer.generate

    def counting(self, ids, **options):
        lengths.extend((ids != 0).sum(1).tolist())
        return generate(self, ids, **options | {"max_new_tokens": 2})

    monkeypatch.setattr(Transformer, "generate", counting)
    text = f"{'word ' * 300}\tWort\n{PAIRS}Word\t{'Wort ' * 9000}\n"
    _, _, err = train(f"{NEW} {FILES} --valid x.tsv --out out", x_tsv=text)
    assert "2 longer than 256 tokens" in err
    assert len(lengths) == 2
    assert max(lengths) < 20


def test_translate_refuses_a_line_past_its_limit(train):
    for text in ("word " * 2048, "w" * 1_000_000):
        result = train("translate first", f"Go.\n{text}\n")
        assert_refused(result, "line 2: longer than the limit of 2,048 tokens", "--max-length")
    assert train("translate first --max-length 3000 --max-new-tokens 1", "w" * 2100)[0] == 0


def test_out_of_memory_on_a_cpu_names_the_remedy(train, monkeypatch):
    for method in ("forward", "generate"):
        monkeypatch.setattr(Transformer, method, lambda *_, **__: torch.empty(2**58))
    assert_refused(train(f"{NEW} {FILES} --out out"), "out of memory; lower --micro-batch-tokens")
    assert_refused(train("translate first en.txt"), "out of memory; lower --num-beams")


def test_the_best_model_by_a_loss_has_the_lowest(train):
    line = "--valid x.tsv --epochs 3 --learning-rate 3 --warmup-steps 3 --keep-best loss --out out"
    best = json.loads(train(f"{NEW} {FILES} {line} --max-steps 3", x_tsv=PAIRS)[1])["valid_loss"]
    rows = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    losses = [row["valid_loss"] for row in rows if "valid_loss" in row]
    assert best == min(losses) < losses[-1]
    assert train("translate out en.txt --max-new-tokens 1")[0] == 0
