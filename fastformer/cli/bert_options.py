"""The options that the BERT commands share."""

import argparse
import re
from pathlib import Path

from fastformer.cli.options import UsageError
from fastformer.cli.training_options import add_reading_arguments, positive_int
from fastformer.recipes.bert import conll
from fastformer.recipes.headers import Columns

_SHORTEST_ROW = 5  # [CLS], two [SEP] and a token of each text
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".jsonl", ".ndjson", ".json"), "table"),
    **dict.fromkeys((".conll", ".conllu", ".bio", ".iob", ".iob2"), "conll"),
    **dict.fromkeys((".zip", ".xlsx", ".ods"), "table"),  # for the reader to name what they are
}
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")


def add_max_length(parser: argparse.ArgumentParser, default: str) -> None:
    def row_length(text: str) -> int:
        if (length := positive_int(text)) < _SHORTEST_ROW:
            raise argparse.ArgumentTypeError(f"must be at least {_SHORTEST_ROW}, not {text!r}")
        return length

    parser.add_argument(
        "--max-length", type=row_length, metavar="TOKENS", help=f"of a row (default: {default})"
    )


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    about = "rows in a step, over all processes (default: 32)"
    parser.add_argument("--batch-size", type=positive_int, default=32, metavar="N", help=about)


def add_input_arguments(parser: argparse.ArgumentParser, *formats: str) -> None:
    add = parser.add_argument
    add("--format", choices=formats, help="table: CSV, TSV or JSON Lines (default: by extension)")
    add(
        "--text-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a name, or a number from 1; twice for a pair",
    )
    add_reading_arguments(parser, tables=True)
    add_max_length(parser, "the model's positions; for questions, at most 384")
    about = "from one window of a question's context to the next (default: 128)"
    add("--doc-stride", type=positive_int, metavar="TOKENS", help=about)


def format_of(args: argparse.Namespace, path: Path | str) -> str | None:
    return args.format or _FORMATS.get(Path(_COMPRESSED.sub("", str(path).lower())).suffix)


def table_columns(args: argparse.Namespace, labelled: bool) -> Columns:
    if len(args.text_column) > 2:
        raise UsageError("--text-column may be given twice at most")
    return Columns(args.text_column, args.label_column if labelled else (), labelled)


def conll_columns(args: argparse.Namespace, labelled: bool) -> conll.Columns:
    def index(option: str, given: list[str]) -> int | None:
        if len(given) > 1:
            raise UsageError(f"a CoNLL file has one {option}")
        if given and (not given[0].isdecimal() or int(given[0]) < 1):
            raise UsageError(f"a CoNLL file's columns are numbered from 1, so not {given[0]!r}")
        return int(given[0]) - 1 if given else None

    tag = index("--label-column", args.label_column) if labelled else None
    return conll.Columns(index("--text-column", args.text_column), tag, labelled)
