"""What the BERT tasks share: loading, shuffling and saving."""

import hashlib
import random
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.model import Model, Pretrained
from fastformer.models.bert.tokenizer import WordPieces
from fastformer.recipes import checkpoints
from fastformer.recipes.run import Run
from fastformer.recipes.task import Example, Task
from fastformer.recipes.text_files import InputError

INFERENCE_TOKENS = 4096  # in a batch without gradients
Item = TypeVar("Item")


class BertTask(Task[Example]):
    model: Pretrained
    tokenizer: WordPieces

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save(folder, self.model.config.max_position_embeddings)


def locate(name: str) -> str | Path:
    """A name on the Hub as it is, and a folder's newest model."""
    return checkpoints.newest_model(Path(name)) if Path(name).is_dir() else name


def load(
    kind: type[Model], name: str | Path, **options: Any
) -> tuple[Model, WordPieces, list[str]]:
    """Also what loading has warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = kind.from_pretrained(name, **options)
    tokenizer = WordPieces.load(Source(name))
    if tokenizer.size > model.config.vocab_size:
        raise InputError(
            f"{name} has a vocabulary of {tokenizer.size} tokens, "
            f"but embeddings for {model.config.vocab_size}"
        )
    return model, tokenizer, [str(w.message) for w in caught if str(name) in str(w.message)]


def start_from(run: Run, kind: type[Model], name: str, **options: Any) -> tuple[Model, WordPieces]:
    """The run's own checkpoint, if it has one."""
    model, tokenizer, notes = load(kind, run.checkpoint or locate(name), **options)
    for note in notes:
        run.say(note)
    return model, tokenizer


def length_limit(model: Pretrained, max_length: int | None, pairs: bool = False) -> int:
    if pairs and model.config.type_vocab_size < 2:
        raise InputError("the model has one token type, so it cannot read pairs of texts")
    positions = model.config.max_position_embeddings
    if max_length and max_length > positions:
        raise InputError(f"--max-length is {max_length}, and the model has {positions} positions")
    return max_length or positions


def shuffled_batches(items: Sequence[Item], size: int, seed: int, epoch: int) -> list[list[Item]]:
    order = random.Random(f"order {seed} {epoch}").sample(items, len(items))
    return [order[start : start + size] for start in range(0, len(order), size)]


def inference_batches(lengths: Iterable[int], tokens: int = INFERENCE_TOKENS) -> list[slice]:
    """Consecutive rows: without padding, sorting them would gain nothing."""
    batches, start, total, end = [], 0, 0, 0
    for end, length in enumerate(lengths, 1):
        total += length
        if total >= tokens:
            batches.append(slice(start, end))
            start, total = end, 0
    return [*batches, slice(start, end)] if start < end else batches


def digest(items: Iterable[object]) -> str:
    """Of the data as read, by which a resumed run knows it again."""
    state = hashlib.sha256()
    for item in items:
        state.update(ascii(item).encode())
    return state.hexdigest()[:16]
