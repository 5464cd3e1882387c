"""`fastformer finetune-bert`."""

import argparse
import json
from itertools import chain
from pathlib import Path

from fastformer.cli import bert_options, training_options
from fastformer.cli.options import UsageError
from fastformer.models.folders import require
from fastformer.recipes.bert import answering, squad
from fastformer.recipes.bert.classification import Classification
from fastformer.recipes.bert.conll import read_conll
from fastformer.recipes.bert.finetuning import Finetuning, Recipe, predates_tasks
from fastformer.recipes.bert.labels import MULTI_LABEL, QUESTION_ANSWERING, TAGGING, TASKS, as_list
from fastformer.recipes.bert.question_answering import QuestionAnswering
from fastformer.recipes.bert.tagging import Tagging, tagged_sentences
from fastformer.recipes.run import Run
from fastformer.recipes.settings import Settings
from fastformer.recipes.tables import stream_table
from fastformer.recipes.training import train

_SETTINGS = Settings(
    learning_rate=5e-5, epochs=3, weight_decay=0.01, clip_norm=1.0, validate_every=500
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--train",
        type=Path,
        required=True,
        metavar="FILE",
        help="a table of texts and labels, a CoNLL file of words and tags, or SQuAD's JSON",
    )
    add("--valid", type=Path, metavar="FILE")
    add(
        "--model",
        default="google-bert/bert-base-uncased",
        metavar="NAME",
        help="a folder, or a name on the Hugging Face Hub (default: %(default)s)",
    )
    bert_options.add_input_arguments(parser, "table", "conll", "squad")
    add(
        "--label-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a name, or a number from 1; repeat it where each label has a column of 0 and 1",
    )
    add("--task", choices=TASKS, help="default: as the labels suggest")
    add(
        "--no-label",
        action="append",
        metavar="VALUE",
        help="skip the rows with this label; may be repeated (default: -, NA, nan and the like)",
    )
    bert_options.add_batch_size(parser)
    training_options.add_training_arguments(parser)


def run(args: argparse.Namespace) -> int:
    form = _format(args)
    if (form == "squad") != (args.task == QUESTION_ANSWERING) and args.task:
        raise UsageError(f"SQuAD's JSON is for --task {QUESTION_ANSWERING}, which reads no other")
    if form == "squad" and (args.text_column or args.label_column or args.no_label):
        raise UsageError("SQuAD's JSON has no columns or labels to choose")
    if form != "squad" and args.doc_stride:
        raise UsageError("--doc-stride is for questions in SQuAD's JSON")
    if form == "conll" and args.task not in (None, TAGGING):
        raise UsageError(f"a CoNLL file is for {TAGGING}, and --task {args.task} needs a table")
    if len(args.label_column) > 1 and args.task not in (None, MULTI_LABEL):
        raise UsageError(f"--task {args.task} takes one --label-column")
    if args.valid and form != "squad":
        require("sklearn")  # now, and not after the training
    recipe = Recipe(
        args.model,
        args.batch_size,
        args.max_length,
        args.train,
        args.valid,
        args.task,
        args.no_label,
    )
    with Run(args.out, training_options.settings_from(args, _SETTINGS)) as this_run:
        task = _READERS[form](args, this_run, recipe)
        if metrics := train(task, this_run):
            print(json.dumps(metrics))
    return 0


def _format(args: argparse.Namespace) -> str:
    if args.task == QUESTION_ANSWERING:
        return args.format or "squad"
    form = bert_options.format_of(args, args.train) or ("conll" if args.task == TAGGING else None)
    may_be_squad = not args.format and ".json" in args.train.name.lower() and args.train.is_file()
    if may_be_squad and squad.looks_like_squad(args.train, args.encoding):
        return "squad"
    if not form:
        raise UsageError(f"the name {args.train} does not show its format: pass --format")
    return form


def _from_squad(args: argparse.Namespace, run: Run, recipe: Recipe) -> Finetuning:
    return QuestionAnswering(run, recipe, args.doc_stride or answering.STRIDE, args.encoding)


def _from_conll(args: argparse.Namespace, run: Run, recipe: Recipe) -> Finetuning:
    reading, columns = (
        training_options.reading_from(args, run.say),
        bert_options.conll_columns(args, True),
    )
    if predates_tasks(run):
        columns = columns._replace(
            word=columns.word or 0, tag=-1 if columns.tag is None else columns.tag
        )
    valid = args.valid and read_conll(args.valid, columns, reading)
    return Tagging(run, recipe, read_conll(args.train, columns, reading), valid)


def _from_table(args: argparse.Namespace, run: Run, recipe: Recipe) -> Finetuning:
    reading, columns = (
        training_options.reading_from(args, run.say),
        bert_options.table_columns(args, True),
    )
    valid = args.valid and stream_table(args.valid, columns, reading)
    first = next(rest := stream_table(args.train, columns, reading))
    records = chain([first], rest)
    has_lists = None not in (as_list(first.texts[0]), as_list(first.label))
    if args.task == TAGGING or (has_lists and not args.task and not predates_tasks(run)):
        sentences = tagged_sentences(args.train, records)
        held_out = tagged_sentences(args.valid, valid) if valid else None
        return Tagging(run, recipe, sentences, held_out)
    return Classification(run, recipe, records, valid, columns.labels if columns.labels[1:] else ())


_READERS = {"table": _from_table, "conll": _from_conll, "squad": _from_squad}
