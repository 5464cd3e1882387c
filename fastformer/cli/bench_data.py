"""The sentence lengths that `fastformer bench` reads from a user's files."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fastformer.bench.lengths import Pair
from fastformer.bench.runner import first_line
from fastformer.bench.translation import VOCABULARY
from fastformer.bench.workload import Workload
from fastformer.cli.options import UsageError
from fastformer.models import folders
from fastformer.recipes.headers import Columns
from fastformer.recipes.tables import read_table
from fastformer.recipes.text_files import InputError

_FEWEST_ROWS = 128  # the largest batch
_MOST_PAIRS = 100_000
_LONGEST = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sentence lengths (default: fits to SST-2 and Multi30k)")
    group.add_argument(
        "--data", type=Path, metavar="FOLDER", help="for BERT: holds a train.tsv like SST-2's"
    )
    group.add_argument(
        "--tokenizer",
        default="google-bert/bert-base-uncased",
        help="the name or folder of the tokenizer for --data (default: %(default)s)",
    )
    group.add_argument(
        "--source", type=Path, metavar="FILE", help="for the encoder-decoder: a sentence a line"
    )
    group.add_argument("--target", type=Path, metavar="FILE", help="the translations of --source")


def sentences(args: argparse.Namespace) -> tuple[int, ...]:
    """The tokens in each sentence of a GLUE-style `train.tsv`, in the folder or in its `sst2`."""
    if args.data is None:
        return ()
    if args.quick:
        raise UsageError("--data serves the BERT steps, which --quick leaves out")
    with _blamed_on("--data"):
        paths = [p for p in (args.data / "train.tsv", args.data / "sst2/train.tsv") if p.is_file()]
        if not paths:
            raise InputError(f"{args.data} holds neither train.tsv nor sst2/train.tsv")
        records = read_table(paths[0], Columns(["sentence"], labelled=False))
        texts = [record.texts[0] for record in records if record.texts]
        _check_enough(paths[0], len(texts), "sentences")

        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
        return tuple(map(len, tokenizer(texts, truncation=True, max_length=_LONGEST)["input_ids"]))


def pairs(args: argparse.Namespace) -> tuple[Pair, ...]:
    """The tokens on each side of parallel text, as `train-translation` would encode it."""
    if args.source is None and args.target is None:
        return ()
    if args.source is None or args.target is None:
        raise UsageError("--source and --target go together")
    if args.quick:
        raise UsageError("--source serves the encoder-decoder, which --quick leaves out")
    with _blamed_on("--source and --target"):
        folders.require("numpy")
        from fastformer.recipes.translation.corpus import Corpus
        from fastformer.recipes.translation.parallel import ParallelText
        from fastformer.recipes.translation.vocabulary import Vocabulary

        text = ParallelText(args.source, args.target)
        corpus = Corpus(text, Vocabulary.train(text.sample(), VOCABULARY), _LONGEST)
        print(corpus.summary, file=sys.stderr)
        _check_enough(args.source, len(corpus.sizes), "usable pairs")
    stride = -(-len(corpus.sizes) // _MOST_PAIRS)
    sources, targets = (side.lengths[::stride].tolist() for side in (corpus.source, corpus.target))
    return tuple(zip(sources, targets, strict=True))


def origins(args: argparse.Namespace, workloads: Iterable[Workload]) -> dict[str, str]:
    """For the report: where the lengths of these workloads came from."""
    facts = {}
    for workload in workloads:
        if getattr(workload, "sentences", None):
            facts["sentence_lengths"] = "read from --data" if args.data else "fitted to SST-2"
        if getattr(workload, "pairs", None):
            read = "read from --source and --target"
            facts["pair_lengths"] = read if args.source else "fitted to Multi30k"
    return facts


def _check_enough(path: Path, count: int, rows: str) -> None:
    if count < _FEWEST_ROWS:
        raise InputError(f"{path} has {count} {rows}, fewer than {_FEWEST_ROWS}")


@contextmanager
def _blamed_on(option: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, InputError, OSError, ValueError) as error:
        raise UsageError(f"{option}: {first_line(error)}") from error
