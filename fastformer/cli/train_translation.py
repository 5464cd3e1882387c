"""`fastformer train-translation`."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fastformer.cli import training_options, transformer_options
from fastformer.cli.options import UsageError
from fastformer.cli.transformer_options import OF_A_NEW_MODEL, given
from fastformer.models.folders import require
from fastformer.recipes.run import Run
from fastformer.recipes.training import train
from fastformer.recipes.translation.parallel import ParallelTable, ParallelText
from fastformer.recipes.translation.recipe import FROM_MODEL, RECIPES, Recipe, Start

_TOGETHER = (
    ("source", "target"),
    ("valid_source", "valid_target"),
    ("source_column", "target_column"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--source", type=Path, metavar="FILE", help="a sentence a line")
    add("--target", type=Path, metavar="FILE", help="their translations")
    add("--train", type=Path, metavar="FILE", help="or both, as two columns of a table")
    add("--valid-source", type=Path, metavar="FILE")
    add("--valid-target", type=Path, metavar="FILE")
    add("--valid", type=Path, metavar="FILE", help="a table like --train")
    add("--source-column", metavar="NAME", help="a name, or a number from 1 (default: the first)")
    add("--target-column", metavar="NAME", help="likewise (default: the second)")
    training_options.add_reading_arguments(parser, tables=True)
    add("--preset", choices=RECIPES, help="sizes and defaults (default: base)")
    add("--model", type=Path, metavar="DIR", help="or a trained model, with its vocabulary")
    transformer_options.add_training_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check(args)
    for module in ("numpy", "safetensors", "tokenizers"):
        require(module)
    from fastformer.recipes.translation.task import Translation

    recipe = _recipe(args)
    with Run(args.out, recipe.settings) as this_run:
        reading = training_options.reading_from(args, this_run.say)
        columns = list(given(args, "source_column", "target_column").values())

        def read(table: Path | None, source: Path, target: Path) -> ParallelText:
            if table:
                return ParallelTable(table, columns, reading)
            return ParallelText(source, target, reading, resuming=bool(this_run.checkpoint))

        text, held_out = (
            read(args.train, args.source, args.target),
            (args.valid, args.valid_source, args.valid_target),
        )
        valid = read(*held_out) if any(held_out) else None
        if metrics := train(Translation(this_run, recipe, text, valid), this_run):
            print(json.dumps(metrics))
    return 0


def _check(args: argparse.Namespace) -> None:
    def flags(names: Iterable[str]) -> str:
        return " and ".join(f"--{name.replace('_', '-')}" for name in names)

    for names in _TOGETHER:
        if len(given(args, *names)) == 1:
            raise UsageError(f"{flags(names)} go together")
    if bool(args.train) == bool(args.source):
        raise UsageError("pass either --source and --target, or --train")
    if args.valid and args.valid_source:
        raise UsageError("pass either --valid-source and --valid-target, or --valid")
    if args.source_column and not (args.train or args.valid):
        raise UsageError("--source-column and --target-column need a table: pass --train")
    if args.source_column and args.source_column == args.target_column:
        raise UsageError("--source-column and --target-column are the same")
    if args.model and (extra := given(args, *OF_A_NEW_MODEL)):
        raise UsageError(f"--model brings its sizes and its vocabulary: leave out {flags(extra)}")


def _recipe(args: argparse.Namespace) -> Recipe:
    if args.model:
        recipe = Recipe(Start(args.model, args.dropout), FROM_MODEL, batch_tokens=4096)
    else:
        preset = RECIPES[args.preset or "base"]
        recipe = replace(preset, config=transformer_options.config_from(args, preset.config))
    return transformer_options.recipe_from(args, recipe)
