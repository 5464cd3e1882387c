"""`fastformer train-parser`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from fastformer.cli import training_options, transformer_options
from fastformer.models.folders import require
from fastformer.recipes.run import Run
from fastformer.recipes.training import train
from fastformer.recipes.translation.recipe import PARSERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", type=Path, required=True, metavar="FILE", help="trees in Penn brackets")
    add("--valid", type=Path, metavar="FILE")
    training_options.add_reading_arguments(parser)
    add("--preset", choices=PARSERS, default="tiny", help="sizes and defaults (default: tiny)")
    transformer_options.add_training_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for module in ("numpy", "safetensors", "tokenizers"):
        require(module)
    from fastformer.recipes.parsing.task import Parsing

    preset = PARSERS[args.preset]
    config = transformer_options.config_from(args, preset.config)
    recipe = transformer_options.recipe_from(args, replace(preset, config=config))
    with Run(args.out, recipe.settings) as this_run:
        task = Parsing(this_run, recipe, args.train, args.valid, args.encoding)
        if metrics := train(task, this_run):
            print(json.dumps(metrics))
    return 0
