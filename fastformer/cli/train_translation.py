"""`fastformer train-translation`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastformer.cli import training_options
from fastformer.cli.options import UsageError
from fastformer.cli.training_options import fraction, positive_int
from fastformer.models.folders import require
from fastformer.recipes.run import Run
from fastformer.recipes.training import train
from fastformer.recipes.translation import vocabulary
from fastformer.recipes.translation.recipe import RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--source", type=Path, required=True, metavar="FILE", help="a sentence a line")
    add("--target", type=Path, required=True, metavar="FILE", help="their translations")
    add("--valid-source", type=Path, metavar="FILE")
    add("--valid-target", type=Path, metavar="FILE")
    add("--preset", choices=RECIPES, default="base", help="sizes and defaults (default: base)")
    add("--vocab-size", type=positive_int, metavar="N", help="of the joint BPE, at most")
    add("--lowercase", action="store_true", help="read and write lower case only")
    add("--max-length", type=positive_int, metavar="TOKENS", help="skip longer pairs")
    add("--batch-tokens", type=positive_int, metavar="N", help="a side, in each step")
    add("--dropout", type=fraction, metavar="P")
    add("--label-smoothing", type=fraction, metavar="P")
    add("--norm-first", action="store_true", help="pre-norm layers")
    add("--average", type=positive_int, metavar="N", help="the checkpoints to average at the end")
    training_options.add_training_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if (args.valid_source is None) != (args.valid_target is None):
        raise UsageError("--valid-source and --valid-target go together")
    if args.vocab_size and args.vocab_size < vocabulary.SMALLEST:
        raise UsageError(f"--vocab-size must be at least {vocabulary.SMALLEST}, to hold every byte")
    for module in ("numpy", "safetensors", "tokenizers"):
        require(module)
    from fastformer.recipes.translation.corpus import ParallelText
    from fastformer.recipes.translation.task import Translation

    def given(*names: str) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names if getattr(args, name) is not None}

    recipe = RECIPES[args.preset]
    recipe = replace(
        recipe,
        config=replace(recipe.config, **given("vocab_size", "dropout", "norm_first")),
        settings=training_options.settings_from(args, recipe.settings),
        **given("batch_tokens", "label_smoothing", "max_length", "lowercase"),
    )
    with Run(args.out, recipe.settings) as this_run:
        text = ParallelText(args.source, args.target)
        valid = args.valid_source and ParallelText(args.valid_source, args.valid_target)
        if metrics := train(Translation(this_run, recipe, text, valid), this_run):
            print(json.dumps(metrics))
    return 0
