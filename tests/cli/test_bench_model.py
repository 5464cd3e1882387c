import json

import pytest

import fastformer as ff
from tests.huggingface.models import build

QUICKLY = ["--batch", "2", "--seconds", "0", "--device", "cpu", "--json"]
WHISPER = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 8, "decoder_start_token_id": 1}
WHISPER |= {f"{s}_{n}": 1 for s in ("encoder", "decoder") for n in ("layers", "attention_heads")}
WHISPER |= {"suppress_tokens": None, "begin_suppress_tokens": None}


def bench(folder, run, *arguments):
    status, printed, _ = run("bench", "--model", str(folder), *QUICKLY, *arguments)
    (row,) = json.loads(printed)["results"]
    return status, row


@pytest.mark.parametrize(
    ("kind", "head", "told"),
    [
        ("bert", "ForMaskedLM", ["2 of 2 attention calls are packed", "1 × linear_cross_entropy"]),
        ("roberta", "ForQuestionAnswering", ["2 × RobertaLayer", "2 × feed_forward"]),
        ("gpt2", "ForCausalLM", ["attention of GPT2LMHeadModel", "1 × linear_cross_entropy"]),
        ("bart", "ForSeq2SeqLM", ["of 6 attention calls", "1 × linear_cross_entropy"]),
        ("bloom", "", ["BloomModel keeps its own attention"]),
        ("vit", "ForImageClassification", ["2 × attention"]),
        ("whisper", "ForSpeechSeq2Seq", ["4 × attention", "1 × linear_cross_entropy"]),
    ],
)
def test_agreement_time_memory_and_what_ran(kind, head, told, tmp_path, run):
    build(kind, head, dropout=0.1, **WHISPER if kind == "whisper" else {}).save_pretrained(tmp_path)
    extra = [] if kind in ("vit", "whisper") else ["stock-sorted", "no-flags"]
    left_out = [] if kind == "bert" else extra  # to save time
    status, row = bench(tmp_path, run, *(f"--without={name}" for name in left_out))
    assert (status, row["status"]) == (0, "passed"), row["remark"]
    assert list(row["contenders"]) == ["fastformer", "stock", *extra[len(left_out) :]]
    assert all(c["seconds"] > 0 and "peak_bytes" in c for c in row["contenders"].values())
    assert [c["quantity"] for c in row["check"]["comparisons"]] == ["loss", "relative gradient"]
    assert not [phrase for phrase in told if phrase not in row["remark"]], row["remark"]


def test_a_wrong_result_fails_untimed(tmp_path, run, monkeypatch):
    def spoil(model, **flags):
        model.encoder.layer[0].output.LayerNorm.eps = 1.0
        return model

    build("bert").config.save_pretrained(tmp_path)  # no weights
    monkeypatch.setattr(ff, "accelerate", spoil)
    status, row = bench(tmp_path, run)
    assert (status, row["status"], row["contenders"]) == (1, "failed", {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "{folder}"], "--model {folder}: "),
        (["--model", "{folder}", "--quick"], "--model takes no --quick"),
        (["--model", "{folder}", "--batch", "0"], "--batch must be from 1 to"),
        (["--batch", "4"], "--batch goes with --model"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path, run):
    status, _, errors = run("bench", *(argument.format(folder=tmp_path) for argument in arguments))
    assert status == 2
    assert message.format(folder=tmp_path) in errors
