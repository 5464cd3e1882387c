"""The `fastformer` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

from fastformer import __version__
from fastformer.cli import (
    bench,
    check,
    compile,
    finetune_bert,
    info,
    parse,
    predict,
    pretrain_bert,
    train_parser,
    train_translation,
    translate,
)
from fastformer.cli.options import UsageError
from fastformer.models.folders import FolderError, MissingExtraError
from fastformer.recipes.optimization import is_out_of_memory
from fastformer.recipes.text_files import InputError

_COMMANDS = {
    "bench": (bench, "time fastformer beside stock PyTorch, after checking its results"),
    "check": (check, "hold every op on this device to the accuracy rule"),
    "compile": (compile, "compile the GPU kernels for an architecture, without a GPU"),
    "info": (info, "show the versions, the hardware and the back ends chosen"),
    "train-translation": (train_translation, "train an encoder-decoder on parallel text"),
    "translate": (translate, "translate each line of a file or of standard input"),
    "train-parser": (train_parser, "train an encoder-decoder to write constituency trees"),
    "parse": (parse, "write a tree for each line of words"),
    "pretrain-bert": (pretrain_bert, "pre-train a BERT on plain text"),
    "finetune-bert": (
        finetune_bert,
        "fine-tune a BERT to classify or score texts, to tag words or to answer questions",
    ),
    "predict": (predict, "label new text, or answer questions, with a fine-tuned BERT"),
}
_MEMORY_OPTIONS = ("--micro-batch-tokens", "--num-beams", "--max-length")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if something failed. Bad arguments exit with 2."""
    parser = argparse.ArgumentParser(
        prog="fastformer", description="Fused Transformer training kernels for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"fastformer {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        module.add_arguments(commands.add_parser(name, help=summary, description=description))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command][0].run(args)
    except UsageError as error:
        commands.choices[args.command].error(str(error))
    except BrokenPipeError:  # the reader has gone, as `head` does; Python would flush again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, FolderError, MissingExtraError, OSError) as error:
        print(f"fastformer {args.command}: error: {error}", file=sys.stderr)
        return 1
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = (name for name in _MEMORY_OPTIONS if name[2:].replace("-", "_") in args)
        advice = next((f"; lower {name}" for name in remedies), "")
        print(f"{error}\nfastformer {args.command}: error: out of memory{advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
