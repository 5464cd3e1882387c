"""What the BERT tasks share: loading, shuffling and saving."""

import random
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fastformer.models.bert import checkpoint
from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.config import BertConfig
from fastformer.models.bert.pretrained import Model, Pretrained
from fastformer.models.bert.tokenizer import WordPieces
from fastformer.recipes import checkpoints
from fastformer.recipes.task import Example, Task
from fastformer.recipes.text_files import InputError

Items = TypeVar("Items", list[Any], "array[int]")


class BertTask(Task[Example]):
    model: Pretrained
    tokenizer: WordPieces

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save(folder, self.model.config.max_position_embeddings)


def locate(name: str, say: Callable[[str], None]) -> Source:
    """A name on the Hub as it is, and a folder's newest model."""
    return Source(checkpoints.newest_model(Path(name), say) if Path(name).is_dir() else name)


def load_tokenizer(source: Source) -> WordPieces:
    room, tokenizer = source.config().vocab_size, WordPieces.load(source)
    if tokenizer.size > room:
        raise InputError(
            f"{source} has a vocabulary of {tokenizer.size} tokens, but embeddings for {room}"
        )
    return tokenizer


def load_model(kind: type[Model], source: Source, **changes: Any) -> tuple[Model, list[str]]:
    """Also notes on what did not load. Only a head may be new."""
    model = kind(source.config(**changes))
    misfit = checkpoint.copy_weights(model, source)
    faults = [why for name, why in misfit.resized.items() if not name.startswith("classifier.")]
    faults += [f"{name} is missing" for name in misfit.missing if checkpoint.in_encoder(name)]
    if faults:
        raise InputError(f"the weights of {source} do not fit its config.json: {faults[0]}")
    return model.eval(), misfit.notes(source)


def length_limit(config: BertConfig, max_length: int | None, pairs: bool = False) -> int:
    if pairs and config.type_vocab_size < 2:
        raise InputError("the model has one token type, so it cannot read pairs of texts")
    positions = config.max_position_embeddings
    if max_length and max_length > positions:
        raise InputError(f"--max-length is {max_length}, and the model has {positions} positions")
    return max_length or positions


def shuffled_batches(items: Items, size: int, seed: int, epoch: int) -> list[Items]:
    order = items[:]
    random.Random(f"order {seed} {epoch}").shuffle(order)
    order.reverse()  # stored runs count on the order of `random.sample`, which this is
    return [order[start : start + size] for start in range(0, len(order), size)]
