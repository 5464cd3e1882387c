"""The options of the commands that train or run a model."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from fastformer.backends import precision
from fastformer.bench import machine
from fastformer.bench.workload import DTYPES
from fastformer.cli import options
from fastformer.recipes.settings import Settings
from fastformer.recipes.text_files import Reading


def _number(kind: type, expected: str, accepts: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")

    return parse


positive_int = _number(int, "a positive integer", lambda value: value > 0)
natural = _number(int, "an integer, 0 or more", lambda value: 0 <= value < 2**63)
positive_float = _number(float, "a positive number", lambda value: 0 < value < math.inf)
finite_float = _number(float, "a number", math.isfinite)
not_negative = _number(float, "a number, 0 or more", lambda value: 0 <= value < math.inf)
fraction = _number(float, "at least 0 and below 1", lambda value: 0 <= value < 1)


def add_reading_arguments(parser: argparse.ArgumentParser, tables: bool = False) -> None:
    def encoding(name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
        return name

    about = "of the files that are not Unicode, such as windows-1252"
    parser.add_argument("--encoding", type=encoding, metavar="NAME", help=about)
    if tables:
        about = "skip and count a table's rows that have too many or too few fields, or no text"
        parser.add_argument("--skip-bad-rows", action="store_true", help=about)


def reading_from(args: argparse.Namespace, say: Callable[[str], None]) -> Reading:
    return Reading(args.encoding, args.skip_bad_rows, say)


def say(note: str) -> None:
    print(note, file=sys.stderr)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("device")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    group.add_argument("--threads", type=positive_int, help="CPU threads (default: torch's)")
    group.add_argument(
        "--dtype", choices=DTYPES, help="half types mean mixed precision (default: the fastest)"
    )


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Defaults are None, which `settings_from` fills from the recipe."""
    group = parser.add_argument_group("training")
    add = group.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="for the model, log and checkpoints")
    add("--resume", action="store_true", help="continue the run in --out, if there is one")
    add("--max-steps", type=positive_int, metavar="N", help="counted from the start of the run")
    add("--epochs", type=positive_int, metavar="N")
    add("--max-minutes", type=positive_float, metavar="M", help="counted from this command's start")
    add("--learning-rate", type=positive_float, metavar="RATE", help="the peak")
    add("--warmup-steps", type=natural, metavar="N")
    add("--weight-decay", type=not_negative, metavar="RATE", help="AdamW's, on matrices only")
    add(
        "--micro-batch-tokens",
        type=positive_int,
        metavar="N",
        help="split batches into parts of about this size; lower it if memory runs out",
    )
    add("--save-every", type=positive_int, metavar="STEPS")
    add("--validate-every", type=positive_int, metavar="STEPS")
    add(
        "--keep-best",
        nargs="?",
        const="",
        metavar="METRIC",
        help="end with the model that validated best (default metric: the task's first)",
    )
    add("--seed", type=natural, metavar="N")
    add_device_arguments(parser)


def device_and_dtype(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    """Under torchrun, each process takes the GPU of its local rank."""
    name = args.device
    if "LOCAL_RANK" in os.environ and name in (None, "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = options.set_up_device(
        argparse.Namespace(device=name, threads=args.threads, backend="auto")
    )
    return device, DTYPES[args.dtype] if args.dtype else _fastest_dtype(device)


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return precision.fastest(device)[0]
    return torch.bfloat16 if machine.has_bf16(device) else torch.float32


def settings_from(args: argparse.Namespace, defaults: Settings) -> Settings:
    """Takes each option named as a field. Either of --max-steps and --epochs replaces both."""
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    given["device"], given["dtype"] = device_and_dtype(args)
    if args.max_steps or args.epochs:
        defaults = replace(defaults, max_steps=None, epochs=None)
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return replace(defaults, **changes)
