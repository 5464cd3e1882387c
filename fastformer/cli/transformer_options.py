"""The options that the encoder-decoder's commands share."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fastformer.cli import training_options
from fastformer.cli.options import UsageError
from fastformer.cli.training_options import fraction, positive_int
from fastformer.models import TransformerConfig
from fastformer.models.folders import read_json
from fastformer.models.transformer.config import POSITIONS
from fastformer.recipes.blocks import text_blocks
from fastformer.recipes.text_files import InputError, read_lines
from fastformer.recipes.translation import vocabulary
from fastformer.recipes.translation.recipe import Recipe

_OF_THE_CONFIG = ("vocab_size", "norm_first", "positions", "max_positions")
OF_A_NEW_MODEL = ("preset", "config", "lowercase", "separate_embeddings", *_OF_THE_CONFIG)
_SORTED_AT_ONCE = 400_000  # characters


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="JSON with sizes that replace the preset's")
    add("--vocab-size", type=positive_int, metavar="N", help="of the joint BPE, at most")
    add("--lowercase", action="store_true", help="the model knows lower case only")
    add("--max-length", type=positive_int, metavar="TOKENS", help="skip longer sentences")
    add("--batch-tokens", type=positive_int, metavar="N", help="a side, in each step")
    add("--dropout", type=fraction, metavar="P")
    add("--label-smoothing", type=fraction, metavar="P")
    add("--norm-first", action="store_true", help="pre-norm layers")
    add("--positions", choices=POSITIONS, help="default: sinusoidal")
    add("--max-positions", type=positive_int, metavar="N", help="if learned (default: 1024)")
    add("--separate-embeddings", action="store_true", help="give the source its own")
    add("--average", type=positive_int, metavar="N", help="the checkpoints to average at the end")
    training_options.add_training_arguments(parser)


def config_from(args: argparse.Namespace, preset: Any) -> TransformerConfig:
    if args.vocab_size and args.vocab_size < vocabulary.SMALLEST:
        raise UsageError(f"--vocab-size must be at least {vocabulary.SMALLEST}, to hold every byte")
    fields = asdict(preset) | (_sizes(args.config) if args.config else {})
    fields |= given(args, "dropout", *_OF_THE_CONFIG)
    if args.separate_embeddings:
        fields["share_embeddings"] = False
    if args.max_positions and fields["positions"] != "learned":
        raise UsageError("--max-positions needs --positions learned; the others have no limit")
    try:
        return TransformerConfig(**fields)
    except ValueError as error:
        raise InputError(f"{args.config}: {error}") from None


def recipe_from(args: argparse.Namespace, defaults: Recipe) -> Recipe:
    settings = training_options.settings_from(args, defaults.settings)
    changes = given(args, "batch_tokens", "label_smoothing", "max_length", "lowercase")
    return replace(defaults, settings=settings, **changes)


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in names}
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="DIR", help="the --out of a run, or one of its checkpoints")
    add("input", nargs="?", default="-", metavar="FILE", help="default: standard input")
    add(
        "--max-length",
        type=positive_int,
        default=2048,
        metavar="TOKENS",
        help="refuse a longer line, whose time grows with its square (default: %(default)s)",
    )
    training_options.add_reading_arguments(parser)
    training_options.add_device_arguments(parser)


def input_blocks(args: argparse.Namespace) -> Iterator[list[tuple[int, str]]]:
    """Numbered lines, as many at once as are worth sorting by length."""
    is_typed = args.input == "-" and sys.stdin.isatty()  # someone is waiting for each line
    lines = enumerate(sys.stdin if is_typed else read_lines(args.input, args.encoding), 1)
    return text_blocks(lines, lambda pair: len(pair[1]), 1 if is_typed else _SORTED_AT_ONCE)


def write_lines(lines: Iterable[str]) -> None:
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
    sys.stdout.buffer.flush()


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
