"""`fastformer pretrain-bert`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from fastformer.cli import bert_options, training_options
from fastformer.cli.options import UsageError
from fastformer.cli.training_options import positive_int
from fastformer.models import folders
from fastformer.models.bert.config import PRESETS, BertConfig
from fastformer.recipes.bert.pretraining import Pretraining, Recipe
from fastformer.recipes.run import Run
from fastformer.recipes.settings import Settings
from fastformer.recipes.text_files import InputError
from fastformer.recipes.training import train

_FROM_SCRATCH = Settings(learning_rate=1e-4, epochs=40, eps=1e-6, weight_decay=0.01, clip_norm=1.0)
_TINY = replace(_FROM_SCRATCH, learning_rate=2e-3)
_FROM_CHECKPOINT = replace(_FROM_SCRATCH, learning_rate=5e-5, epochs=3)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--train",
        type=Path,
        nargs="+",
        required=True,
        metavar="FILE",
        help="a sentence a line, and an empty line between documents",
    )
    add("--valid", type=Path, metavar="FILE")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--preset", choices=PRESETS, help="the sizes of a new model (default: base)")
    start("--config", type=Path, metavar="FILE", help="or its config.json")
    start("--model", metavar="NAME", help="or continue from a folder or a model on the Hub")
    vocabulary = parser.add_mutually_exclusive_group().add_argument
    vocabulary("--vocab-size", type=positive_int, metavar="N", help="of the WordPieces to learn")
    vocabulary("--vocab", type=Path, metavar="FILE", help="or a vocab.txt, a token a line")
    add("--cased", action="store_true", help="keep capitals and accents")
    bert_options.add_max_length(parser, "128")
    training_options.add_reading_arguments(parser)
    bert_options.add_batch_size(parser)
    training_options.add_training_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.model and (args.vocab or args.vocab_size or args.cased):
        raise UsageError("--model brings its vocabulary: leave out --vocab, --vocab-size, --cased")
    if streams := [path for path in args.train if str(path) == "-" or path.is_fifo()]:
        raise UsageError(f"--train is read more than once, so {streams[0]} must be a file")
    defaults = _FROM_CHECKPOINT if args.model else _TINY if args.preset == "tiny" else _FROM_SCRATCH
    start = args.model or _config(args)
    recipe = Recipe(
        start, args.vocab, not args.cased, args.batch_size, args.max_length, args.encoding
    )
    with Run(args.out, training_options.settings_from(args, defaults)) as this_run:
        if metrics := train(Pretraining(this_run, recipe, args.train, args.valid), this_run):
            print(json.dumps(metrics))
    return 0


def _config(args: argparse.Namespace) -> BertConfig:
    changes = {"vocab_size": args.vocab_size} if args.vocab_size else {}
    if not args.config:
        return BertConfig.preset(args.preset or "base", **changes)
    saved = folders.read_json(args.config)
    try:
        return BertConfig.from_dict(saved, **changes)
    except ValueError as error:
        raise InputError(f"{args.config}: {error}") from None
