"""A joint byte-level BPE: any text has an encoding, and decoding needs no detokeniser."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fastformer.models import folders

FILE = "tokenizer.json"
_SPECIAL_TOKENS = ("<pad>", "<s>", "</s>")  # in the order of TransformerConfig's ids
SMALLEST = 256 + len(_SPECIAL_TOKENS)
# Merges stay within a word or a number. Marks count as letters, for the scripts that need them.
_PIECE = r" ?(?:[\p{L}\p{M}]+|\p{N}+|.)"


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # "</s>" in a sentence is only text
        self._longest_token = max(map(len, tokenizer.get_vocab()))  # in bytes

    def __len__(self) -> int:
        return self.tokenizer.get_vocab_size()

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.tokenizer,)

    @property
    def is_lowercase(self) -> bool:
        return self.tokenizer.normalizer.normalize_str("A").endswith("a")

    @staticmethod
    def train(sentences: Iterable[str], size: int, lowercase: bool = False) -> "Vocabulary":
        library = folders.require("tokenizers")
        clean, split = library.normalizers, library.pre_tokenizers
        tokenizer = library.Tokenizer(library.models.BPE())
        steps = [clean.NFC(), clean.Lowercase()] if lowercase else [clean.NFC()]
        tokenizer.normalizer = clean.Sequence([*steps, clean.Prepend(" ")])
        pieces = split.Split(library.Regex(_PIECE), "isolated")
        as_bytes = split.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = split.Sequence([pieces, as_bytes])
        tokenizer.decoder = library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            special_tokens=list(_SPECIAL_TOKENS),
            initial_alphabet=split.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(map(tidy, sentences), trainer)
        # Rebuilt, because a freshly trained BPE does not cache the words that it encodes.
        return Vocabulary(library.Tokenizer.from_str(tokenizer.to_str()))

    @staticmethod
    def load(folder: Path) -> "Vocabulary":
        path, library = folders.locate(folder, FILE), folders.require("tokenizers")
        stored = path.read_bytes()
        try:
            return Vocabulary(library.Tokenizer.from_buffer(stored))
        except ValueError as error:
            raise folders.FolderError(f"{path} is damaged: {error}") from None

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.tokenizer.to_str(), encoding="utf-8")

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Each sentence's ids, closed by the end token."""
        end = self.tokenizer.token_to_id(_SPECIAL_TOKENS[2])
        encodings = self.tokenizer.encode_batch_fast([tidy(text) for text in sentences])
        return [[*encoding.ids, end] for encoding in encodings]

    def surely_exceeds(self, sentence: str, tokens: int) -> bool:
        """Told without encoding, which takes some 150 bytes for each character."""
        most = tokens * self._longest_token
        return len(sentence) > most and len(tidy(sentence)) > most

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """One line each, whatever bytes the model chose."""
        return [tidy(text) for text in self.tokenizer.decode_batch(rows)]


def tidy(sentence: str) -> str:
    """Composes accents, and makes one space of any run of white space or line separators."""
    return unicodedata.normalize("NFC", " ".join(sentence.split()))
