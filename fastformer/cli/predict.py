"""`fastformer predict`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import islice

from fastformer.cli import bert_options, training_options
from fastformer.cli.options import UsageError
from fastformer.models import folders
from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.model import BertForSequenceClassification, BertForTokenClassification
from fastformer.recipes.bert import common, prediction
from fastformer.recipes.bert.conll import read_conll
from fastformer.recipes.bert.finetuning import TASK
from fastformer.recipes.bert.tables import read_table
from fastformer.recipes.optimization import autocast
from fastformer.recipes.text_files import InputError, read_lines

_AT_ONCE = 1000  # texts between one write and the next


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the --out of finetune-bert, or a name on the Hub")
    add("input", nargs="?", default="-", metavar="FILE", help="default: standard input")
    add("--scores", action="store_true", help="add each label's probability")
    bert_options.add_input_arguments(parser, "lines", "table", "conll")
    training_options.add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device, dtype = training_options.device_and_dtype(args)
    name = common.locate(args.model)
    source = Source(name)
    tags_words = _tags_words(source)
    kind = BertForTokenClassification if tags_words else BertForSequenceClassification
    model, tokenizer, faults = common.load(kind, name)
    if faults:
        raise InputError(faults[0])
    model.to(device)
    trained_on = source.json(TASK).get("texts") if source.is_local else None
    texts = trained_on or max(1, len(args.text_column))
    limit = common.length_limit(model, args.max_length, pairs=texts == 2)
    items = _sentences(args) if tags_words else _texts(args, texts, is_known=bool(trained_on))

    def show(label: str, score: float) -> str:
        return f"{label}\t{score:.4f}\n" if args.scores else f"{label}\n"

    too_long = 0
    is_typed = args.input == "-" and sys.stdin.isatty()
    while chunk := list(islice(items, 1 if is_typed else _AT_ONCE)):
        with autocast(device, dtype):
            if tags_words:
                found, cut = prediction.tag(model, tokenizer, chunk, limit)
                output = [
                    "".join(f"{w}\t{show(*tag)}" for w, tag in zip(words, tags, strict=True)) + "\n"
                    for words, tags in zip(chunk, found, strict=True)
                ]
            else:
                rows = prediction.rows_of_texts(tokenizer, list(filter(None, chunk)), limit)
                labels = iter(prediction.classify(model, tokenizer, rows))
                output = [show(*next(labels)) if item else "\n" for item in chunk]
                cut = sum(row.truncated for row in rows)
        too_long += cut
        sys.stdout.buffer.write("".join(output).encode())
        sys.stdout.buffer.flush()
    if too_long:
        rest = "; the rest of each was tagged on its own" if tags_words else ""
        print(f"{too_long} of the texts were truncated to {limit} tokens{rest}", file=sys.stderr)
    return 0


def _tags_words(source: Source) -> bool:
    """Whether the model is a tagger. Raises unless it is that or a classifier."""
    config = source.config()
    kind = (source.json(folders.CONFIG).get("architectures") or ["model of no stated kind"])[0]
    if kind not in (BertForSequenceClassification.__name__, BertForTokenClassification.__name__):
        raise InputError(f"{source} is a {kind}, which gives no labels: run finetune-bert on it")
    if config.num_labels == 1 or config.problem_type not in (None, "single_label_classification"):
        raise InputError(f"{source} gives scores, not one label of several: call it from Python")
    return kind == BertForTokenClassification.__name__


def _lines(path: str) -> Iterator[str]:
    return iter(sys.stdin) if path == "-" and sys.stdin.isatty() else read_lines(path)


def _sentences(args: argparse.Namespace) -> Iterator[Sequence[str]]:
    """The words of each."""
    if bert_options.format_of(args, args.input) == "conll":
        return (s.words for s in read_conll(args.input, bert_options.conll_columns(args, False)))
    return (item[0].split() if item else [] for item in _texts(args, 1, is_known=True))


def _texts(args: argparse.Namespace, count: int, is_known: bool) -> Iterator[Sequence[str]]:
    """`count` texts for each row, or none for an empty line."""
    form = bert_options.format_of(args, args.input)
    if form == "conll":
        raise UsageError(f"{args.model} classifies texts, and a CoNLL file is for a tagger")
    if form == "table":
        records = read_table(args.input, bert_options.table_columns(args, False))
        if is_known and len(records[0].texts) != count:
            wanted = "--text-column once" if count == 1 else "--text-column twice"
            raise InputError(f"the model reads {count} of a row's texts at a time: pass {wanted}")
        yield from (record.texts for record in records)
        return
    if args.text_column:
        raise UsageError("--text-column needs a table: pass --format table")
    for number, line in enumerate(_lines(args.input), 1):
        texts = line.split("\t") if count == 2 else [line]
        if line.strip() and len(texts) != count:
            raise InputError(f"{args.input}, line {number}: expected two texts, with a tab between")
        yield texts if line.strip() else []
