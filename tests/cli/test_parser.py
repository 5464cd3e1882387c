"""train-parser and parse."""

import json

import torch

from fastformer.models import folders
from tests.cli.training import assert_refused, command  # noqa: F401

TREES = [
    "(ROOT (S (NP (DT the) (NN cat)) (VP (VBD sat)) (. .)))",
    "(ROOT (S (NP (NNP Anna)) (VP (VBD ran) (PP (IN in) (NP (NNP Paris))))))",
    "(ROOT (NP (NN cat)))",
]
SIZES = {"d_model": 32, "nhead": 2, "num_encoder_layers": 1, "num_decoder_layers": 1, "dropout": 0}
FILES = {"a_ptb": "\n".join(TREES), "sizes_json": json.dumps(SIZES)}
TRAIN = "train-parser --train a.ptb --config sizes.json --learning-rate 0.01 --warmup-steps 10"


def test_trees_are_learnt_and_written(command):  # noqa: F811
    status, out, _ = command(f"{TRAIN} --valid a.ptb --out out --max-steps 80", **FILES)
    metrics = json.loads(out)
    assert (status, metrics["valid_f1"], metrics["valid_tag_accuracy"]) == (0, 100, 100)
    assert 0 < metrics["valid_right_branching_f1"] < 100
    lines = "the cat sat .\n \nAnna  ran in\tParis\r\ncat"
    assert command("parse out", lines) == (0, "\n".join([TREES[0], "", *TREES[1:], ""]), "")
    assert_refused(command("parse out --max-length 3", "a\nb c d e"), "line 2", "--max-length")
    assert_refused(command("parse start"), "not from train-parser")
    assert_refused(command("translate out"), "fastformer parse")


def test_resuming_gives_the_weights_of_an_unbroken_run(command):  # noqa: F811
    line = f"{TRAIN} --dropout 0.1 --batch-tokens 20 --resume"
    for out, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        assert command(f"{line} --out {out} --max-steps {steps}", **FILES)[0] == 0
    whole, parts = (
        folders.read_tensors(folders.locate(o, folders.WEIGHTS)) for o in ("whole", "parts")
    )
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)
    assert_refused(command(f"{line} --out parts", a_ptb=TREES[0]), "started with trees")


def test_a_fault_leaves_no_folder(command, tmp_path):  # noqa: F811
    files = FILES | {"b_ptb": f"{TREES[0]}\n{TREES[1][:-1]}"}
    assert_refused(
        command(f"{TRAIN} --valid b.ptb --out out", **files), "b.ptb, line 2: unbalanced"
    )
    assert not (tmp_path / "out").exists()
