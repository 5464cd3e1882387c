"""pretrain-bert, finetune-bert and predict, on a tiny model."""

import io
import json
import math
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from fastformer.cli import main
from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.tokenizer import WordPieces
from tests.huggingface.models import transformers
from tests.models.berts import SIZES, VOCABULARY, build, save_with_tokenizer

ANIMALS, VERDICTS = ("the cat", "a dog", "dogs", "anna"), ("good", "bad")
REVIEWS = [(f"{who} sat {how}", how) for who, how in product(ANIMALS, VERDICTS)]
TAGGED = "anna B-PER\nran O\nin O\nnew B-LOC\nyork I-LOC\n\ncats O\nsat O\nin O\nparis B-LOC\n\n"
TEXT = "The cat sat in Paris.\nA dog ran, not Anna!\nNew York dogs ran.\n\n" * 8
QUICK = "--learning-rate", 0.01, "--max-steps", 30, "--device", "cpu", "--dtype", "fp32"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The data, a model to start from, and a classifier and a tagger made from them."""
    folder = tmp_path_factory.mktemp("bert")
    save_with_tokenizer(build("BertForPreTraining", hidden_dropout_prob=0.05), folder / "start")
    (folder / "reviews.csv").write_text("text,label\n" + "".join(f"{t},{x}\n" for t, x in REVIEWS))
    (folder / "tags.conll").write_text(TAGGED)
    (folder / "text.txt").write_text(TEXT)
    (folder / "sizes.json").write_text(json.dumps(SIZES | {"vocab_size": 100}))
    for out, data in (("classifier", "reviews.csv"), ("tagger", "tags.conll")):
        paths = {"--model": "start", "--train": data, "--valid": data, "--out": out}
        arguments = [f"{flag}={folder / name}" for flag, name in paths.items()]
        assert main(["finetune-bert", *arguments, *map(str, QUICK)]) == 0
    return folder


@pytest.fixture
def command(run, shared, tmp_path, monkeypatch):
    """Runs in a folder that has the shared files, and any others given by name."""
    shutil.copytree(shared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def command(line, stdin="", **files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return run(*line.split(), "--device", "cpu", "--dtype", "fp32")

    return command


def test_both_tasks_are_learnt(shared):
    classifier, tagger = (
        json.loads((shared / name / "run.json").read_text()) for name in ("classifier", "tagger")
    )
    assert classifier["valid_accuracy"] == tagger["valid_f1"] == 100


def test_classes_for_lines_and_tables(command):
    status, out, err = command("predict classifier", f"dogs sat bad\n\nanna sat good{' a' * 20}\n")
    assert (status, out.split("\n")[:2], out.count("\n")) == (0, ["bad", ""], 3)
    assert "1 of the texts were truncated to 16 tokens" in err
    assert command("predict classifier reviews.csv")[1].split() == [label for _, label in REVIEWS]


def test_transformers_gives_the_same_class_and_score(command):
    result = transformers.pipeline("text-classification", "classifier", device="cpu")("Dogs ran!")
    label, score = command("predict classifier --scores", "Dogs ran!")[1].split()
    assert (label, float(score)) == (
        result[0]["label"],
        pytest.approx(result[0]["score"], abs=1e-4),
    )


def test_tags_for_lines_and_conll(command):
    expected = TAGGED.replace(" ", "\t")
    assert command("predict tagger", "anna ran in new york\ncats sat in paris")[1] == expected
    assert command("predict tagger tags.conll")[1] == expected


def test_transformers_gives_the_same_tags(command):
    words = ["Annas", "\u200b", "ran,", "zebra", "Paris"]
    inputs = transformers.AutoTokenizer.from_pretrained("tagger")(
        words, is_split_into_words=True, return_tensors="pt"
    )
    model = transformers.AutoModelForTokenClassification.from_pretrained("tagger")
    scores, classes = model(**inputs).logits[0].softmax(1).max(1)
    lines = command("predict tagger --scores", " ".join(words))[1].strip().split("\n")
    assert lines[1] == "\u200b\tO\t1.0000"
    for index in (0, 2, 3, 4):
        (word, tag, score), piece = lines[index].split(), inputs.word_to_tokens(index).start
        assert (word, tag) == (words[index], model.config.id2label[classes[piece].item()])
        assert float(score) == pytest.approx(scores[piece].item(), abs=1e-4)


def test_every_word_of_a_long_sentence_is_tagged(command):
    words = ["cats"] * 9 + ["!" * 30, "paris"]
    _, out, err = command("predict tagger", " ".join(words))
    assert out.split()[::2] == words
    assert "1 of the texts were truncated" in err


def test_pairs_with_numbers_as_labels_from_another_classifier(command, tmp_path):
    rows = [("good", "cat", 10), ("cat", "good", 2), ("a " * 20, "bad", -1)]
    table = "".join(
        json.dumps({"premise": a, "hypothesis": b, "label": c}) + "\n" for a, b, c in rows
    )
    config = tmp_path / "classifier/config.json"  # or learning the order would depend on the masks
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_dropout_prob": 0.0}))
    line = "finetune-bert --model classifier --train p.jsonl --out out --max-steps 40"
    status, _, err = command(f"{line} --learning-rate 0.02", p_jsonl=table)
    assert status == 0
    for note in ("3 labels: -1, 2, 10", "3 rows, 1 truncated to 16", "no weights for classifier"):
        assert note in err
    assert command("predict out p.jsonl")[1] == "10\n2\n-1\n"
    assert command("predict out", "good\tcat\ncat\tgood\n")[1] == "10\n2\n"
    assert "line 2: expected two texts" in command("predict out", "a\tb\ngood\n")[2]
    assert "pass --text-column twice" in command("predict out reviews.csv")[2]


def test_pretraining_from_scratch_beats_token_frequencies(command):
    line = "pretrain-bert --train text.txt --valid text.txt --config sizes.json --out out"
    status, out, _ = command(f"{line} --max-steps 120 --batch-size 16 --learning-rate 0.02")
    metrics = json.loads(out)
    assert status == 0
    assert metrics["valid_masked_lm_loss"] < metrics["valid_unigram_loss"] < math.log(25)
    assert transformers.AutoTokenizer.from_pretrained("out").tokenize("Paris.") == ["paris", "."]
    assert command("finetune-bert --model out --train tags.conll --out tuned --epochs 1")[0] == 0


def test_a_given_vocabulary(command):
    line = "pretrain-bert --train text.txt --preset tiny --vocab v.txt --cased --max-steps 1"
    assert command(f"{line} --out out", v_txt="\n".join(["Paris", *VOCABULARY]))[0] == 0
    config = transformers.AutoConfig.from_pretrained("out")
    assert (config.vocab_size, config.pad_token_id) == (len(VOCABULARY) + 1, 1)
    assert transformers.AutoTokenizer.from_pretrained("out")("Paris")["input_ids"] == [3, 0, 4]


TRAININGS = [
    "pretrain-bert --train text.txt --batch-size 5",
    "finetune-bert --train reviews.csv --batch-size 3",
    "finetune-bert --train tags.conll",
]


@pytest.mark.parametrize("line", TRAININGS)
def test_a_resumed_run_ends_where_a_whole_one_does(command, tmp_path, line):
    line += " --model start --max-steps 5 --save-every 3 --out out"
    assert command(line)[0] == 0
    expected = {name: t.clone() for name, t in load_file("out/model.safetensors").items()}
    shutil.rmtree("out/checkpoints/step-0000005")
    shutil.rmtree("start")
    assert "Resuming from out/checkpoints/step-0000003" in command(f"{line} --resume")[2]
    torch.testing.assert_close(load_file("out/model.safetensors"), expected, rtol=0, atol=0)
    assert "started with batch_size" in command(f"{line} --resume --batch-size 7")[2]


@pytest.mark.parametrize("line", TRAININGS)
def test_splitting_a_batch_keeps_its_loss(command, tmp_path, line):
    save_with_tokenizer(build("BertForPreTraining"), tmp_path / "start")  # without dropout
    losses = []
    for tokens in (1000, 4):
        command(f"{line} --model start --max-steps 1 --micro-batch-tokens {tokens} --out {tokens}")
        losses.append(json.loads((tmp_path / f"{tokens}/metrics.jsonl").read_text())["loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


FINETUNE, PRETRAIN = "finetune-bert --model start --out out", "pretrain-bert --out out --train"


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        (f"{FINETUNE} --train absent.csv", "", "cannot read absent.csv"),
        (f"{FINETUNE} --train text.txt", "", "pass --format"),
        (f"{FINETUNE} --train x.csv", "text,label\na,1\nb,1", "only the label '1'"),
        (
            f"{FINETUNE} --train x.csv",
            "text,label\na,Yes\nb,yes",
            "line 3: the label 'yes' differs",
        ),
        (f"{FINETUNE} --train reviews.csv --valid x.csv", "text,label\na,so", "line 2: the label"),
        (f"{FINETUNE} --train reviews.csv --valid x.csv", "text1,text2,label\na,b,bad", "pairs"),
        (f"{FINETUNE} --train reviews.csv --max-length 17", "", "the model has 16 positions"),
        (f"{FINETUNE} --train reviews.csv --model ./absent", "", "./absent is not a folder"),
        (f"{FINETUNE} --train tags.conll --label-column ner", "", "numbered from 1"),
        (f"{PRETRAIN} x.csv --config sizes.json", "\n", "x.csv has fewer than two sentences"),
        (f"{PRETRAIN} text.txt --vocab x.csv", "a\nb", "x.csv: the vocabulary has no [PAD]"),
        (f"{PRETRAIN} text.txt --config x.csv", '{"model_type": "t5"}', "model_type is 't5'"),
        (f"{PRETRAIN} text.txt --model start --cased", "", "--model brings its vocabulary"),
        (f"{PRETRAIN} text.txt --max-length 4", "", "must be at least 5"),
        (f"{PRETRAIN} -", "", "must be a file"),
        ("predict start", "", "is a BertForPreTraining, which gives no labels"),
        ("predict classifier tags.conll", "", "a CoNLL file is for a tagger"),
    ],
)
def test_faults_are_named_and_leave_nothing(command, tmp_path, line, text, message):
    status, out, err = command(line, x_csv=text)
    assert status in (1, 2)
    assert message in err
    assert not out
    assert not (tmp_path / "out").exists()


def test_a_head_keeps_its_labels_or_starts_afresh(command, tmp_path):
    save_with_tokenizer(
        build("BertForSequenceClassification", id2label={0: "good", 1: "bad"}), tmp_path / "old"
    )
    line = "finetune-bert --model old --max-steps 1 --learning-rate 1e-9"
    command(f"{line} --train reviews.csv --out same")
    err = command(f"{line} --train new.csv --out other", new_csv="text,label\ncat,x\ndog,y\n")[2]
    old, same, other = (
        load_file(f"{name}/model.safetensors")["classifier.weight"]
        for name in ("old", "same", "other")
    )
    assert json.loads((tmp_path / "same/config.json").read_text())["id2label"]["0"] == "good"
    torch.testing.assert_close(same, old)
    assert not torch.allclose(other, old, atol=1e-3)
    assert "starts afresh" in err


def test_an_interrupted_run_serves_as_a_start(command, tmp_path):
    shutil.copytree("classifier/checkpoints", tmp_path / "partial/checkpoints")
    assert (
        command("finetune-bert --model partial --train reviews.csv --max-steps 1 --out x")[0] == 0
    )


def test_the_tokenizer_s_settings_win_as_in_transformers(command, tmp_path):
    path = tmp_path / "classifier/tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_lower_case": False}))
    theirs = transformers.AutoTokenizer.from_pretrained("classifier")
    ours = WordPieces.load(Source("classifier"))
    assert ours.encode(["Good good"]) == [theirs.encode("Good good", add_special_tokens=False)]
    assert len(set(ours.encode(["Good good"])[0])) == 2
