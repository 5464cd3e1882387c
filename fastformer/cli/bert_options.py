"""The options that the BERT commands share."""

import argparse
from pathlib import Path

from fastformer.cli.options import UsageError
from fastformer.cli.training_options import positive_int
from fastformer.recipes.bert import conll, tables

_SHORTEST_ROW = 5  # [CLS], two [SEP] and a token of each text
_FORMATS = dict.fromkeys((".csv", ".tsv", ".jsonl", ".ndjson", ".json"), "table") | dict.fromkeys(
    (".conll", ".conllu", ".bio", ".iob", ".iob2"), "conll"
)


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
        help="twice for a pair; in a CoNLL file, a number from 1",
    )
    add_max_length(parser, "the model's positions")


def format_of(args: argparse.Namespace, path: Path | str) -> str | None:
    return args.format or _FORMATS.get(Path(str(path).lower().removesuffix(".gz")).suffix)


def table_columns(args: argparse.Namespace, labelled: bool) -> tables.Columns:
    if len(args.text_column) > 2:
        raise UsageError("--text-column may be given twice at most")
    return tables.Columns(args.text_column, args.label_column if labelled else None, labelled)


def conll_columns(args: argparse.Namespace, labelled: bool) -> conll.Columns:
    def index(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise UsageError(f"a CoNLL file's columns are numbered from 1, so not {text!r}")
        return int(text) - 1

    if len(args.text_column) > 1:
        raise UsageError("a CoNLL file has one --text-column")
    word = index(args.text_column[0]) if args.text_column else None
    if not labelled:
        return conll.Columns(word, None)
    return conll.Columns(word, index(args.label_column) if args.label_column else -1)
