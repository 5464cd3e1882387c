"""`fastformer translate`."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from fastformer.cli import training_options
from fastformer.cli.training_options import finite_float, positive_int
from fastformer.recipes import checkpoints
from fastformer.recipes.blocks import text_blocks
from fastformer.recipes.optimization import autocast
from fastformer.recipes.text_files import InputError, read_lines
from fastformer.recipes.translation.translator import Translator, load
from fastformer.recipes.translation.vocabulary import Vocabulary

_SORTED_AT_ONCE = 400_000  # characters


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
    add(
        "--max-length",
        type=positive_int,
        default=2048,
        metavar="TOKENS",
        help="refuse a longer line, whose time grows with its square (default: %(default)s)",
    )
    training_options.add_reading_arguments(parser)
    training_options.add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device, dtype = training_options.device_and_dtype(args)
    model, vocabulary = load(checkpoints.newest_model(args.model, training_options.say))
    search = args.num_beams, args.length_penalty, args.max_new_tokens
    translator = Translator(model.to(device), vocabulary, *search)
    for lines in _chunks(args, vocabulary):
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


def _chunks(args: argparse.Namespace, vocabulary: Vocabulary) -> Iterator[list[str]]:
    is_typed = args.input == "-" and sys.stdin.isatty()  # someone is waiting for each line
    lines = enumerate(sys.stdin if is_typed else read_lines(args.input, args.encoding), 1)
    most = args.max_length
    for block in text_blocks(lines, lambda pair: len(pair[1]), 1 if is_typed else _SORTED_AT_ONCE):
        for number, line in block:
            if vocabulary.surely_exceeds(line, most) or len(vocabulary.encode([line])[0]) > most:
                raise InputError(
                    f"{args.input}, line {number}: longer than the limit of {most:,} tokens; "
                    "split it into sentences, or raise --max-length"
                )
        if block[0][0] == 1 and all("\t" in line.strip() for _, line in block):
            training_options.say(
                f"{args.input} seems to have columns; each line is translated whole"
            )
        yield [line for _, line in block]
