"""`fastformer train-translation`."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fastformer.cli import training_options
from fastformer.cli.options import UsageError
from fastformer.cli.training_options import fraction, positive_int
from fastformer.models import TransformerConfig
from fastformer.models.folders import read_json, require
from fastformer.recipes.run import Run
from fastformer.recipes.text_files import InputError
from fastformer.recipes.training import train
from fastformer.recipes.translation import vocabulary
from fastformer.recipes.translation.parallel import ParallelTable, ParallelText
from fastformer.recipes.translation.recipe import FROM_MODEL, RECIPES, Recipe, Start

_TOGETHER = (
    ("source", "target"),
    ("valid_source", "valid_target"),
    ("source_column", "target_column"),
)
_OF_A_NEW_MODEL = ("preset", "config", "vocab_size", "lowercase", "norm_first")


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
    add("--config", type=Path, metavar="FILE", help="JSON with sizes that replace the preset's")
    add("--model", type=Path, metavar="DIR", help="or a trained model, with its vocabulary")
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
    _check(args)
    for module in ("numpy", "safetensors", "tokenizers"):
        require(module)
    from fastformer.recipes.translation.task import Translation

    recipe = _recipe(args)
    with Run(args.out, recipe.settings) as this_run:
        reading = training_options.reading_from(args, this_run.say)
        columns = list(_given(args, "source_column", "target_column").values())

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
        if len(_given(args, *names)) == 1:
            raise UsageError(f"{flags(names)} go together")
    if bool(args.train) == bool(args.source):
        raise UsageError("pass either --source and --target, or --train")
    if args.valid and args.valid_source:
        raise UsageError("pass either --valid-source and --valid-target, or --valid")
    if args.source_column and not (args.train or args.valid):
        raise UsageError("--source-column and --target-column need a table: pass --train")
    if args.source_column and args.source_column == args.target_column:
        raise UsageError("--source-column and --target-column are the same")
    if args.model and (given := _given(args, *_OF_A_NEW_MODEL)):
        raise UsageError(f"--model brings its sizes and its vocabulary: leave out {flags(given)}")
    if args.vocab_size and args.vocab_size < vocabulary.SMALLEST:
        raise UsageError(f"--vocab-size must be at least {vocabulary.SMALLEST}, to hold every byte")


def _recipe(args: argparse.Namespace) -> Recipe:
    if args.model:
        recipe = Recipe(Start(args.model, args.dropout), FROM_MODEL, batch_tokens=4096)
    else:
        recipe = RECIPES[args.preset or "base"]
        sizes = asdict(recipe.config) | (_sizes(args.config) if args.config else {})
        try:
            config = TransformerConfig(
                **sizes | _given(args, "vocab_size", "dropout", "norm_first")
            )
        except ValueError as error:
            raise InputError(f"{args.config}: {error}") from None
        recipe = replace(recipe, config=config)
    settings = training_options.settings_from(args, recipe.settings)
    changes = _given(args, "batch_tokens", "label_smoothing", "max_length", "lowercase")
    return replace(recipe, settings=settings, **changes)


def _sizes(path: Path) -> dict[str, Any]:
    sizes, usual = read_json(path), asdict(TransformerConfig())
    sizes.pop("model_type", None)  # a run's own config.json serves
    for name, value in sizes.items():
        if name not in usual:
            raise InputError(f"{path}: {name!r} is not one of {', '.join(usual)}")
        if name.endswith("_token_id") and value != usual[name]:
            raise InputError(f"{path}: {name} is {usual[name]} in a learnt vocabulary")
        if name == "vocab_size" and not (isinstance(value, int) and value >= vocabulary.SMALLEST):
            raise InputError(f"{path}: vocab_size must be at least {vocabulary.SMALLEST}")
    return sizes


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in names}
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }
