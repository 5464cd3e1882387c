"""`fastformer predict`."""

import argparse
import json
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from fastformer.cli import bert_options, training_options
from fastformer.cli.options import UsageError
from fastformer.cli.training_options import say
from fastformer.models import (
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertForTokenClassification,
    folders,
)
from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.pretrained import Pretrained
from fastformer.recipes.bert import answering, common, squad
from fastformer.recipes.bert.classification import PROBLEM_TYPES, TASK
from fastformer.recipes.bert.conll import read_conll
from fastformer.recipes.bert.labels import (
    CLASSIFICATION,
    QUESTION_ANSWERING,
    REGRESSION,
    TAGGING,
    TASKS,
)
from fastformer.recipes.bert.prediction import Predictor
from fastformer.recipes.bert.rows import rows_of_texts
from fastformer.recipes.bert.tagging import words_of
from fastformer.recipes.blocks import text_blocks
from fastformer.recipes.headers import FAMILIAR, filled
from fastformer.recipes.optimization import autocast
from fastformer.recipes.tables import stream_table
from fastformer.recipes.text_files import InputError, read_lines

_AT_ONCE = 200_000  # characters between one write and the next
_LINES_THAT_SHOW_A_FORMAT = 50
_OWN_HEADS: dict[str, type[Pretrained]] = {
    TAGGING: BertForTokenClassification,
    QUESTION_ANSWERING: BertForQuestionAnswering,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the --out of finetune-bert, or a name on the Hub")
    add("input", nargs="?", default="-", metavar="FILE", help="default: standard input")
    add("--scores", action="store_true", help="add each label's probability")
    add("--task", choices=TASKS, help="default: as the model's config.json says")
    bert_options.add_input_arguments(parser, "lines", "table", "conll", "squad")
    about = f"default: {answering.LONGEST_ANSWER}"
    add("--max-answer-length", type=training_options.positive_int, metavar="TOKENS", help=about)
    training_options.add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device, dtype = training_options.device_and_dtype(args)
    source = common.locate(args.model, say)
    task = _task(source, args.task)
    model, faults = common.load_model(_OWN_HEADS.get(task, BertForSequenceClassification), source)
    if faults:
        raise InputError(faults[0])
    write = _answer_questions if task == QUESTION_ANSWERING else partial(_label, task=task)
    try:
        with autocast(device, dtype):
            write(args, source, model.to(device))
    except FloatingPointError as error:
        raise InputError(f"{error}: its weights are broken, or need --dtype fp32") from None
    return 0


def _answer_questions(args: argparse.Namespace, source: Source, model: Pretrained) -> None:
    if args.format not in (None, "squad") or args.text_column or args.scores:
        raise UsageError(f"{args.model} answers SQuAD's JSON, which has no columns or --scores")
    questions, has_unanswerable = squad.read_squad(args.input, args.encoding, labelled=False)
    trained = source.json(TASK) if source.is_local else {}
    limit = common.length_limit(model.config, args.max_length, pairs=True)
    limit = args.max_length or min(limit, trained.get("max_length", answering.MAX_LENGTH))
    stride = args.doc_stride or trained.get("doc_stride", answering.STRIDE)
    windows = answering.Windows(common.load_tokenizer(source), limit, stride)
    may_abstain = trained.get("may_abstain", has_unanswerable)
    longest = args.max_answer_length or answering.LONGEST_ANSWER
    print(json.dumps(answering.answer(model, windows, questions, may_abstain, longest)))
    if windows.cut_questions:
        say(f"{windows.cut_questions} of the questions were truncated")


def _label(args: argparse.Namespace, source: Source, model: Pretrained, task: str) -> None:
    may_be_squad = not args.format and args.input.endswith(".json") and Path(args.input).is_file()
    is_squad = may_be_squad and squad.looks_like_squad(Path(args.input), args.encoding)
    if is_squad or args.format == "squad" or args.doc_stride or args.max_answer_length:
        raise UsageError(f"{args.model} does {task}, and answers no questions")
    predictor = Predictor(model, tokenizer := common.load_tokenizer(source))
    trained_on = source.json(TASK).get("texts") if source.is_local else None
    texts = trained_on or max(1, len(args.text_column))
    limit = common.length_limit(model.config, args.max_length, pairs=texts == 2)
    if task == TAGGING:
        items = _sentences(args, predictor.names)
    else:
        items = _texts(args, texts, is_known=bool(trained_on))

    def show(label: str, score: str) -> str:
        return f"{label}\t{score}\n" if args.scores and score else f"{label}\n"

    def answers(block: list[Sequence[str]]) -> Iterator[str]:
        if task == TAGGING:
            for words, tags in zip(block, predictor.tag(block, limit), strict=True):
                yield from (f"{word}\t{show(*tag)}" for word, tag in zip(words, tags, strict=True))
                yield "\n"
            return
        rows = rows_of_texts(tokenizer, list(filter(None, block)), limit)
        predictor.too_long += sum(row.truncated for row in rows)
        logits = iter([*predictor.logits(rows)])
        yield from (show(*predictor.answer(next(logits), task)) if x else "\n" for x in block)

    for block in text_blocks(items, lambda x: sum(map(len, x)), 1 if _is_typed(args) else _AT_ONCE):
        sys.stdout.buffer.writelines(line.encode() for line in answers(block))
        sys.stdout.buffer.flush()
    if predictor.too_long:
        rest = "; the rest of each was tagged on its own" if task == TAGGING else ""
        say(f"{predictor.too_long} of the texts were truncated to {limit} tokens{rest}")


def _task(source: Source, asked: str | None) -> str:
    config = source.config()
    kind = (source.json(folders.CONFIG).get("architectures") or ["model of no stated kind"])[0]
    own = next((task for task, head in _OWN_HEADS.items() if head.__name__ == kind), None)
    if not own and kind != BertForSequenceClassification.__name__:
        raise InputError(f"{source} is a {kind}, which gives no labels: run finetune-bert on it")
    if asked and (asked if asked in _OWN_HEADS else None) != own:
        raise InputError(f"{source} is a {kind}, which cannot do --task {asked}")
    stated = next((t for t, name in PROBLEM_TYPES.items() if name == config.problem_type), None)
    usual = REGRESSION if config.num_labels == 1 else CLASSIFICATION
    return own or asked or stated or usual


def _is_typed(args: argparse.Namespace) -> bool:
    return args.input == "-" and sys.stdin.isatty()


def _sentences(args: argparse.Namespace, tags: Collection[str]) -> Iterator[Sequence[str]]:
    """The words of each."""
    form = bert_options.format_of(args, args.input)
    if form == "conll":
        columns, reading = (
            bert_options.conll_columns(args, False),
            training_options.reading_from(args, say),
        )
        return (sentence.words for sentence in read_conll(args.input, columns, reading))
    split = words_of if form == "table" else str.split
    return (split(item[0]) if item else [] for item in _texts(args, 1, is_known=True, tags=tags))


def _texts(
    args: argparse.Namespace, count: int, is_known: bool, tags: Collection[str] = ()
) -> Iterator[Sequence[str]]:
    """`count` texts for each row, or none for an empty one. `tags` are a tagger's."""
    form = bert_options.format_of(args, args.input)
    if form == "conll":
        raise UsageError(f"{args.model} classifies texts, and a CoNLL file is for a tagger")
    if form == "table":
        columns = bert_options.table_columns(args, False)._replace(words=bool(tags))
        empty = 0
        for record in stream_table(args.input, columns, training_options.reading_from(args, say)):
            if is_known and len(record.texts) not in (0, count):
                wanted = "--text-column once" if count == 1 else "--text-column twice"
                raise InputError(
                    f"the model reads {count} of a row's texts at a time: pass {wanted}"
                )
            empty += not record.texts
            yield record.texts
        if empty:
            say(f"{args.input}: {empty:,} rows have no text, and give an empty line")
        return
    if args.text_column:
        raise UsageError("--text-column needs a table: pass --format table")
    lines: Iterator[str] = (
        iter(sys.stdin) if _is_typed(args) else read_lines(args.input, args.encoding)
    )
    head = [] if form or _is_typed(args) else list(islice(lines, _LINES_THAT_SHOW_A_FORMAT))
    if other := _apparent_format(head, tags):
        raise InputError(
            f"{args.input} does not look like a text a line: "
            f"pass --format {other}, or else --format lines"
        )
    for number, line in enumerate(chain(head, lines), 1):
        texts = line.split("\t") if count == 2 else [line]
        if line.strip() and len(texts) != count:
            raise InputError(f"{args.input}, line {number}: expected two texts, with a tab between")
        yield texts if line.strip() else []


def _apparent_format(head: list[str], tags: Collection[str]) -> str | None:
    """Read as plain text, a table or a CoNLL file would have its own labels labelled."""
    lines = [line[:1000] for line in head if line.strip() and not line.startswith("# ")]
    if not lines:
        return None
    names = filled(re.split(r'[,;\t"]', lines[0]))
    if len(FAMILIAR.intersection(names)) > 1 or re.match(r'\s*\{\s*"\w+"\s*:', lines[0]):
        return "table"
    rows = [line.split() for line in lines]
    columns = zip(*(row for row in rows if len(row) == len(rows[-1]) > 1), strict=True)
    is_tagged = any(2 * sum(cell in tags for cell in column) > len(rows) for column in columns)
    return "conll" if is_tagged else None
