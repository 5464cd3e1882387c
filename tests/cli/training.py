"""Running the training commands in a folder of small files."""

import io
import json
from pathlib import Path

import pytest

from tests.models.berts import build, save_with_tokenizer

FINETUNE = "finetune-bert --model start --out out --max-steps 1"


@pytest.fixture
def command(run, tmp_path, monkeypatch):
    """The folder holds a tiny BERT, `start`. A keyword such as x_csv writes the file x.csv."""
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(build("BertForPreTraining"), tmp_path / "start")

    def command(line, stdin="", **files):
        for name, data in files.items():
            data = data.encode() if isinstance(data, str) else data
            Path(name.replace("_", ".")).write_bytes(data)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return run(*line.split(), *["--device=cpu"], *["--dtype=fp32"] * ("--dtype" not in line))

    return command


def stored(path):
    return json.loads(Path(path).read_text("utf-8"))


def edit(path, **changes):
    Path(path).write_text(json.dumps(stored(path) | changes))


def labels(folder="out"):
    return list(stored(f"{folder}/config.json")["id2label"].values())


def assert_refused(result, *parts):
    status, out, err = result
    assert (status in (1, 2), out) == (True, "")
    for part in parts:
        assert part in err.splitlines()[-1]
