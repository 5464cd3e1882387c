"""`fastformer parse`."""

import argparse

from fastformer.cli import training_options, transformer_options
from fastformer.cli.training_options import positive_int
from fastformer.recipes import checkpoints
from fastformer.recipes.optimization import autocast
from fastformer.recipes.parsing.parser import Parser, load
from fastformer.recipes.parsing.trees import words_of
from fastformer.recipes.text_files import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    transformer_options.add_input_arguments(parser)
    about = "1 is greedy (default: 4)"
    parser.add_argument("--num-beams", type=positive_int, default=4, metavar="N", help=about)


def run(args: argparse.Namespace) -> int:
    device, dtype = training_options.device_and_dtype(args)
    model, notation = load(checkpoints.newest_model(args.model, training_options.say))
    parser = Parser(model.to(device), notation, args.num_beams)
    for block in transformer_options.input_blocks(args):
        sentences = [words_of(line) for _, line in block]
        for (number, _), words in zip(block, sentences, strict=True):
            if not parser.fits(words, args.max_length):
                longest = model.config.longest
                positions = f", or its tree than {longest:,} learned positions" if longest else ""
                raise InputError(
                    f"{args.input}, line {number}: longer than --max-length, {args.max_length:,} "
                    f"tokens{positions}; split it into sentences"
                )
        try:
            with autocast(device, dtype):
                trees = iter(parser([words for words in sentences if words]))
        except FloatingPointError as error:
            raise InputError(f"{error}: its weights are broken, or need --dtype fp32") from None
        transformer_options.write_lines(str(next(trees)) if words else "" for words in sentences)
    return 0
