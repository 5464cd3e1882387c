"""`fastformer finetune-bert`."""

import argparse
import json
from pathlib import Path

from fastformer.cli import bert_options, training_options
from fastformer.cli.options import UsageError
from fastformer.recipes.bert.finetuning import Classification, Finetuning, Recipe, Tagging
from fastformer.recipes.run import Run
from fastformer.recipes.settings import Settings
from fastformer.recipes.training import train

_SETTINGS = Settings(
    learning_rate=5e-5, epochs=3, weight_decay=0.01, clip_norm=1.0, validate_every=500
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--train",
        type=Path,
        required=True,
        metavar="FILE",
        help="a table of texts and their classes, or a CoNLL file of words and their tags",
    )
    add("--valid", type=Path, metavar="FILE")
    add(
        "--model",
        default="google-bert/bert-base-uncased",
        metavar="NAME",
        help="a folder, or a name on the Hugging Face Hub (default: %(default)s)",
    )
    bert_options.add_input_arguments(parser, "table", "conll")
    add("--label-column", metavar="NAME", help="in a CoNLL file, a number (default: the last)")
    bert_options.add_batch_size(parser)
    training_options.add_training_arguments(parser)


def run(args: argparse.Namespace) -> int:
    kind = bert_options.format_of(args, args.train)
    if kind is None:
        raise UsageError(f"the name {args.train} does not show its format: pass --format")
    recipe = Recipe(args.model, args.batch_size, args.max_length)
    with Run(args.out, training_options.settings_from(args, _SETTINGS)) as this_run:
        given = this_run, recipe, args.train, args.valid
        if kind == "table":
            task: Finetuning = Classification(*given, bert_options.table_columns(args, True))
        else:
            task = Tagging(*given, bert_options.conll_columns(args, True))
        if metrics := train(task, this_run):
            print(json.dumps(metrics))
    return 0
