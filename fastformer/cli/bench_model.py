"""`fastformer bench --model`."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch

from fastformer.bench import users_model
from fastformer.bench.lengths import fitted_sentence_lengths
from fastformer.bench.runner import first_line
from fastformer.bench.steps import STOCK
from fastformer.bench.users_model import OTHER_BATCH, TEXT_BATCH, UsersModelStep
from fastformer.cli import bench_data, options
from fastformer.cli.options import Plan, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("your own model, in place of the usual workloads")
    group.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="time a Hugging Face model's training step, stock beside accelerated",
    )
    group.add_argument(
        "--batch",
        type=int,
        help=f"examples in its batch (default: {TEXT_BATCH} of text, {OTHER_BATCH} of other kinds)",
    )


def plan(args: argparse.Namespace) -> Plan | None:
    """None without --model."""
    if args.model is None:
        if args.batch is not None:
            raise UsageError("--batch goes with --model")
        return None
    for name in ("quick", "source", "target"):
        if getattr(args, name):
            raise UsageError(f"--model takes no --{name}")
    lengths = bench_data.sentences(args) or fitted_sentence_lengths()
    if args.batch is not None and not 1 <= args.batch <= len(lengths) // 3:
        raise UsageError(f"--batch must be from 1 to {len(lengths) // 3}, not {args.batch}")
    try:
        with redirect_stdout(sys.stderr):
            model = users_model.load(args.model)
            text = users_model.reads_text(model)
            batch = args.batch or (TEXT_BATCH if text else OTHER_BATCH)
            name = Path(args.model).resolve().name
            step = UsersModelStep(name, torch.float32, batch, model, lengths if text else ())
            with torch.no_grad():  # so that a stock model's complaint is not blamed on ours
                step.loss(model, replace(step, batch=1).inputs(STOCK)[0])
    except ImportError as error:
        advice = "pip install 'fastformer[huggingface]'" if error.name == "transformers" else ""
        raise UsageError(f"--model {args.model}: {advice or first_line(error)}") from error
    except Exception as error:  # loaders and models raise all kinds
        raise UsageError(f"--model {args.model}: {first_line(error)}") from error
    return {
        replace(step, dtype=dtype): None for dtype in options.chosen_dtypes(args) or [step.dtype]
    }
