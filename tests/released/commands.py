"""The stored runs' command lines, which work within a copy of a release's `commands` folder."""

import io
import json
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

from fastformer.cli import main
from fastformer.recipes.translation.recipe import RECIPES

STEPS = 6
_TRAINING = f"--max-steps {STEPS} --learning-rate 0.03 --warmup-steps 2"
_FINETUNING = f"finetune-bert --model pretrained --batch-size 3 {_TRAINING}"

# By the name of the run's folder. There is no dropout, whose masks may differ between versions.
TRAINING = {
    "pretraining": "pretrain-bert --train text.txt --valid text.txt --config sizes.json "
    f"--max-length 16 --batch-size 3 {_TRAINING}",
    "classifier": f"{_FINETUNING} --train reviews.csv --valid reviews.csv",
    "tagger": f"{_FINETUNING} --train tags.conll --valid tags.conll",
    "translation": "train-translation --source en.txt --target de.txt --valid-source en.txt "
    "--valid-target de.txt --preset tiny --vocab-size 270 --batch-tokens 40 --dropout 0 "
    + _TRAINING,
}
# These read the checkpoint of an unfinished run.
INFERENCE = {
    "classifier": "predict classifier reviews.csv",
    "tagger": "predict tagger tags.conll",
    "translation": "translate translation en.txt --num-beams 2 --max-new-tokens 4",
}


def run(line):
    """The exit status and the output. The `tiny` translator, 15 MB as a run, is made smaller."""
    tiny = RECIPES["tiny"]
    sizes = {"d_model": 8, "nhead": 2, "dim_feedforward": 8}
    config = replace(tiny.config, **sizes, num_encoder_layers=1, num_decoder_layers=1)
    with (
        mock.patch.dict(RECIPES, tiny=replace(tiny, config=config)),
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as stdout,
    ):
        status = main([*line.split(), "--device", "cpu", "--dtype", "fp32"])
    return status, stdout.buffer.getvalue().decode()


def resume(name):
    """Finishes a run, and gives the steps and losses in its log."""
    status, _ = run(f"{TRAINING[name]} --out {name} --resume")
    assert status == 0
    rows = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
    return {f"{key} at {row['step']}": row[key] for row in rows for key in row if "loss" in key}
