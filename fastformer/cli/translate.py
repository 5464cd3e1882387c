"""`fastformer translate`."""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fastformer.cli import training_options
from fastformer.cli.training_options import finite_float, positive_int
from fastformer.models import Transformer
from fastformer.recipes import checkpoints
from fastformer.recipes.optimization import autocast
from fastformer.recipes.text_files import read_lines
from fastformer.recipes.translation.translator import Translator
from fastformer.recipes.translation.vocabulary import Vocabulary

_SORTED_AT_ONCE = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="DIR", help="the --out of a run, or one of its checkpoints")
    add("input", nargs="?", default="-", metavar="FILE", help="default: standard input")
    add("--num-beams", type=positive_int, default=5, metavar="N", help="1 is greedy (default: 5)")
    add(
        "--length-penalty",
        type=finite_float,
        default=1.0,
        metavar="POWER",
        help="higher favours longer output (default: 1)",
    )
    add(
        "--max-new-tokens",
        type=positive_int,
        metavar="N",
        help="default: twice the line's tokens, plus 50",
    )
    training_options.add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device, dtype = training_options.device_and_dtype(args)
    folder = checkpoints.newest_model(args.model)
    model = Transformer.from_pretrained(folder).to(device)
    search = args.num_beams, args.length_penalty, args.max_new_tokens
    translator = Translator(model, Vocabulary.load(folder), *search)
    for lines in _chunks(args.input):
        with autocast(device, dtype):
            translations = translator(lines)
        sys.stdout.buffer.write("".join(f"{line}\n" for line in translations).encode())
        sys.stdout.buffer.flush()
    if translator.cut_short:
        print(
            f"{translator.cut_short} of the translations reached the length limit; "
            "--max-new-tokens raises it",
            file=sys.stderr,
        )
    return 0


def _chunks(path: str) -> Iterator[list[str]]:
    if path == "-" and sys.stdin.isatty():  # someone is waiting for each line
        yield from ([line] for line in sys.stdin)
        return
    lines = read_lines(path)
    while chunk := list(islice(lines, _SORTED_AT_ONCE)):
        yield chunk
