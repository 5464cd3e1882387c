"""`fastformer translate`."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

from fastformer.cli import training_options, transformer_options
from fastformer.cli.options import UsageError
from fastformer.cli.training_options import finite_float, natural, positive_float, positive_int
from fastformer.recipes import checkpoints
from fastformer.recipes.optimization import autocast
from fastformer.recipes.text_files import InputError
from fastformer.recipes.translation.translator import Translator, load

_BEAMS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    transformer_options.add_input_arguments(parser)
    add = parser.add_argument
    add("--num-beams", type=positive_int, metavar="N", help=f"1 is greedy (default: {_BEAMS})")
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
    add("--n-best", type=positive_int, metavar="N", help="N lines for each line, with scores")
    add("--scores", action="store_true", help="add each translation's score, after a tab")
    add = parser.add_argument_group("sampling, which any of the first four turns on").add_argument
    add("--sample", action="store_true", help="draw translations, in place of searching")
    add("--temperature", type=positive_float, metavar="T", help="divides the logits (default: 1)")
    add("--top-k", type=positive_int, metavar="K", help="from the K likeliest tokens")
    add("--top-p", type=positive_float, metavar="P", help="from the likeliest that add up to P")
    add("--seed", type=natural, metavar="N", help="default: another one each time")


def run(args: argparse.Namespace) -> int:
    device, dtype = training_options.device_and_dtype(args)
    options = _search(args, device)
    model, vocabulary = load(checkpoints.newest_model(args.model, training_options.say))
    if (longest := model.config.longest) and (args.max_new_tokens or 0) > longest:
        raise UsageError(f"--max-new-tokens is above the model's {longest:,} learned positions")
    translator = Translator(model.to(device), vocabulary, options)
    has_scores = args.scores or args.n_best
    for lines in _chunks(args, translator):
        with autocast(device, dtype):
            found = translator.scored(lines)
        transformer_options.write_lines(
            f"{text}\t{score:.4f}" if has_scores else text for each in found for text, score in each
        )
    if translator.cut_short:
        remedy = "--max-new-tokens raises it" + f", up to {longest}" * bool(longest)
        training_options.say(
            f"{translator.cut_short} of the translations reached the length limit; {remedy}"
        )
    return 0


def _search(args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """The options of `generate`."""
    filters = transformer_options.given(args, "temperature", "top_k", "top_p")
    results = args.n_best or 1
    options = transformer_options.given(args, "length_penalty", "max_new_tokens")
    options["num_return_sequences"] = results
    if not (filters or args.sample):
        if args.seed is not None:
            raise UsageError("a search draws nothing: --seed needs --sample")
        if results > (args.num_beams or results):
            raise UsageError(f"--n-best {results} needs at least as many --num-beams")
        return options | {"num_beams": args.num_beams or max(_BEAMS, results)}
    if (args.num_beams or 1) > 1:
        raise UsageError("sampling has no beams: leave out --num-beams")
    if (args.top_p or 1) > 1:
        raise UsageError(f"--top-p must be at most 1, not {args.top_p}")
    generator = torch.Generator(device)
    generator.manual_seed(generator.seed() if args.seed is None else args.seed)
    return options | filters | {"do_sample": True, "generator": generator}


def _chunks(args: argparse.Namespace, translator: Translator) -> Iterator[list[str]]:
    vocabulary, longest = translator.vocabulary, translator.model.config.longest
    most = min(args.max_length, longest or args.max_length)
    remedy = (
        ": the model's learned positions end there"
        if most == longest
        else ", or raise --max-length"
    )
    for block in transformer_options.input_blocks(args):
        for number, line in block:
            if vocabulary.surely_exceeds(line, most) or len(vocabulary.encode([line])[0]) > most:
                raise InputError(
                    f"{args.input}, line {number}: longer than the limit of {most:,} tokens; "
                    f"split it into sentences{remedy}"
                )
        if block[0][0] == 1 and all("\t" in line.strip() for _, line in block):
            training_options.say(
                f"{args.input} seems to have columns; each line is translated whole"
            )
        yield [line for _, line in block]
