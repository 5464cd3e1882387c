import runpy
import sys
from pathlib import Path

import pytest

import fastformer as ff
from tests.huggingface.models import build, transformers

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_sst2.py"


def run_example(monkeypatch, *arguments, example=EXAMPLE):
    monkeypatch.setattr(sys, "argv", [example.name, *map(str, arguments)])
    runpy.run_path(str(example), run_name="__main__")


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ([], {"packed_attention": 4, "attention": 2}),  # the dev batch has no padding
        (["--attention-only", "--steps", 3], {"attention": 8}),
    ],
)
def test_trains_and_reports(options, calls, tmp_path, monkeypatch, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "not"]
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(tmp_path)
    build("bert", "ForSequenceClassification").save_pretrained(tmp_path)
    (tmp_path / "train.tsv").write_text("sentence\tlabel\n" + "good \t1\nnot good \t0\n" * 20)
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\nbad \t0\nbad \t1\n")  # one must be right
    run_example(monkeypatch, tmp_path, "--model", tmp_path, "--device", "cpu", *options)
    report = capsys.readouterr().out
    assert "dev accuracy 50.00%" in report
    for op, count in calls.items():
        assert f"\n{count} calls of {op} on cpu" in report


def test_a_folder_without_data_is_an_error(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_example(monkeypatch, tmp_path)
    assert "holds no train.tsv" in capsys.readouterr().err


def test_a_bad_row_is_found_before_any_training(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.tsv").write_text("SST-2\n\nLabel;Sentence\n1;good\n\n", "utf-16")
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\nbad\t0\nbad\t2\n")
    with pytest.raises(SystemExit):
        run_example(monkeypatch, tmp_path)
    assert "dev.tsv, line 3: expected one sentence and the label 0 or 1" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "head"), [("llama", "ForCausalLM"), ("t5", "ForSeq2SeqLM")])
@pytest.mark.filterwarnings("error:skip_")
def test_the_trainer_gives_stocks_losses(kind, head, tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "not", "positive", "negative"]
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(tmp_path)
    build(kind, head, dropout=0.1).save_pretrained(tmp_path)
    (tmp_path / "train.tsv").write_text("sentence\tlabel\n" + "good \t1\nnot good \t0\n" * 20)
    example = EXAMPLE.with_name("trainer_side_by_side.py")
    with ff.trace() as calls:
        run_example(monkeypatch, tmp_path, "--model", tmp_path, "--steps", 3, example=example)
    assert {call.op for call in calls} >= {"packed_attention", "linear_cross_entropy"}
    assert float(capsys.readouterr().out.split("in 3 losses: ")[1].split()[0]) < 1e-4


def test_lora_learns_a_folder_of_text(tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "not"]
    model, out = tmp_path / "model", tmp_path / "adapter"
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(model)
    build("llama", "ForCausalLM").save_pretrained(model)
    options = tmp_path, "--model", model, "--out", out, "--device", "cpu", "--steps", 10
    example = EXAMPLE.with_name("finetune_lora.py")
    for complaint in ("holds no .txt file", "has 182 tokens, and these settings need 2304"):
        with pytest.raises(SystemExit):
            run_example(monkeypatch, *options, example=example)
        assert complaint in capsys.readouterr().err
        (tmp_path / "text.txt").write_text("not good bad\n" * 60)

    run_example(monkeypatch, *options, "--length", 12, example=example)
    report = capsys.readouterr().out
    before, after = (float(report.split()[place]) for place in (2, 4))
    assert after < before - 0.05
    assert "calls of rotary on cpu" in report
    assert "10 calls of linear_cross_entropy on cpu" in report
    assert (out / "adapter_model.safetensors").is_file()
