"""Text to WordPiece ids, and ids to padded batches. The splitting is the `tokenizers` library's."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastformer.models.bert.checkpoint import Source
from fastformer.models.folders import FolderError, require

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
SPAN = 10_000  # characters at once: the library needs some 150 bytes for each
_CHARACTERS_A_TOKEN = 6  # more than in most text, so that one span mostly gives enough tokens
# transformers' name for each option of the normaliser, then the `tokenizers` library's
_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class Row(NamedTuple):
    """[CLS], a text and [SEP]; for a pair, the second text and [SEP] follow."""

    ids: list[int]
    second_start: int
    truncated: bool


class Word(NamedTuple):
    text: str
    ids: list[int]  # empty for a word of control characters or accents alone


class WordPieces:
    def __init__(self, backend: Any) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.special_ids = [backend.token_to_id(token) for token in SPECIAL_TOKENS]
        if None in self.special_ids:
            lacking = SPECIAL_TOKENS[self.special_ids.index(None)]
            raise FolderError(f"the vocabulary has no {lacking}, so it is not a BERT's")
        self.pad_id, _, self.cls_id, self.sep_id, self.mask_id = self.special_ids
        self.size: int = max(backend.get_vocab().values()) + 1

    @classmethod
    def load(cls, source: Source) -> "WordPieces":
        settings = source.json("tokenizer_config.json")
        options = {
            ours: settings[theirs] for theirs, ours in _OPTIONS.items() if theirs in settings
        }
        if path := source.find("tokenizer.json"):
            read = require("tokenizers").Tokenizer.from_file
            try:
                backend = read(str(path))
            except Exception as error:  # the library raises nothing more specific
                raise FolderError(f"{path} is not a tokenizer: {error}") from None
            if isinstance(backend.normalizer, require("tokenizers").normalizers.BertNormalizer):
                for name, value in options.items():  # they win in transformers too
                    setattr(backend.normalizer, name, value)
            return cls(backend)
        if not (path := source.find("vocab.txt")):
            raise FileNotFoundError(f"{source} has neither tokenizer.json nor vocab.txt")
        kind = settings.get("tokenizer_class") or "BertTokenizer"
        if not kind.startswith("BertTokenizer"):
            raise FolderError(f"{source} needs a {kind}, and only BertTokenizer is supported")
        tokens = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
        return cls.of_vocabulary(tokens, **options)

    @classmethod
    def of_vocabulary(cls, tokens: Iterable[str], **options: Any) -> "WordPieces":
        vocabulary = {token: index for index, token in enumerate(tokens)}
        backend = _backend(vocabulary, options)
        backend.add_special_tokens([token for token in SPECIAL_TOKENS if token in vocabulary])
        pieces = cls(backend)
        # Unused here, but other readers of tokenizer.json count on it.
        backend.post_processor = require("tokenizers").processors.BertProcessing(
            ("[SEP]", pieces.sep_id), ("[CLS]", pieces.cls_id)
        )
        return pieces

    @classmethod
    def train(cls, lines: Iterable[str], size: int, lowercase: bool) -> "WordPieces":
        """The library breaks ties at random, so a run must train once and keep the result."""
        backend = _backend(None, {"lowercase": lowercase})
        trainer = require("tokenizers").trainers.WordPieceTrainer(
            vocab_size=size, special_tokens=list(SPECIAL_TOKENS), show_progress=False
        )
        backend.train_from_iterator((s for line in lines for s in _spans(line, SPAN)), trainer)
        vocabulary = backend.get_vocab()
        return cls.of_vocabulary(sorted(vocabulary, key=vocabulary.get), lowercase=lowercase)

    def save(self, folder: Path, limit: int) -> None:
        """transformers takes the vocabulary from one file, and the options from the other."""
        normalizer = self.backend.normalizer
        settings = {theirs: getattr(normalizer, ours, None) for theirs, ours in _OPTIONS.items()}
        settings |= {"tokenizer_class": "BertTokenizer", "model_max_length": limit}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")
        (folder / "tokenizer.json").write_text(self.backend.to_str(), "utf-8")

    def encode(self, texts: Sequence[str], enough: int | None = None) -> list[list[int]]:
        """The ids of each text. Those of a longer one may stop anywhere past `enough`."""
        size = _CHARACTERS_A_TOKEN * enough if enough else SPAN
        found: list[list[int]] = [[] for _ in texts]
        unread = [(ids, _spans(text, size)) for ids, text in zip(found, texts, strict=True)]
        while unread:
            due = [(ids, rest, span) for ids, rest in unread if (span := next(rest, None))]
            encoded = self.backend.encode_batch_fast([d[2] for d in due], add_special_tokens=False)
            for (ids, _, _), encoding in zip(due, encoded, strict=True):
                ids += encoding.ids
            unread = [(ids, rest) for ids, rest, _ in due if not enough or len(ids) <= enough]
        return found

    def located(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the characters that each stands for."""
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        passed = 0
        for span in _spans(text, SPAN):
            encoded = self.backend.encode(span, add_special_tokens=False)
            ids += encoded.ids
            offsets += [(passed + start, passed + end) for start, end in encoded.offsets]
            passed += len(span)
        return ids, offsets

    def words(self, text: str | Sequence[str]) -> list[Word]:
        """A string is split at spaces and punctuation. A list of words is taken as it is."""
        is_split = not isinstance(text, str)
        encoded = self.backend.encode(text, is_pretokenized=is_split, add_special_tokens=False)
        pieces: dict[int, list[int]] = {index: [] for index in range(len(text) * is_split)}
        for index, piece in zip(encoded.word_ids, encoded.ids, strict=True):
            pieces.setdefault(index, []).append(piece)
        if isinstance(text, str):
            return [Word(text[slice(*encoded.word_to_chars(i))], ids) for i, ids in pieces.items()]
        return [Word(word, pieces[index]) for index, word in enumerate(text)]

    def row(self, first: list[int], second: list[int] | None, limit: int) -> Row:
        """At most `limit` ids. Of a pair, the longer text is cut first."""
        if second is None:
            ids = [self.cls_id, *first[: limit - 2], self.sep_id]
            return Row(ids, len(ids), len(first) > limit - 2)
        room = limit - 3
        half = (room + (len(first) > len(second))) // 2
        kept = min(len(first), max(half, room - len(second)))
        ids = [self.cls_id, *first[:kept], self.sep_id, *second[: room - kept], self.sep_id]
        return Row(ids, kept + 2, len(first) + len(second) > room)

    def row_of_words(self, words: Sequence[Word], limit: int) -> tuple[Row, list[range]]:
        """Also the positions of each word that begins within the limit."""
        row = self.row([piece for word in words for piece in word.ids], None, limit)
        spans, start, end = [], 1, len(row.ids) - 1
        for word in words:
            if word.ids and start >= end:
                break
            spans.append(range(start, min(start + len(word.ids), end)))
            start += len(word.ids)
        return row, spans

    def inputs(self, rows: Sequence[Row], device: torch.device) -> dict[str, Tensor]:
        """The arguments of a model."""
        ids = padded([row.ids for row in rows], self.pad_id, device)
        ends = torch.tensor([(row.second_start, len(row.ids)) for row in rows], device=device)
        positions = torch.arange(ids.shape[1], device=device)
        real = positions < ends[:, 1:]
        types = (real & (positions >= ends[:, :1])).long()
        return {"input_ids": ids, "attention_mask": real, "token_type_ids": types}


def _spans(text: str, size: int) -> Iterator[str]:
    """Cut before white space, which no token spans, or else after SPAN characters without any."""
    if len(text) <= size:
        return iter([text])
    return (match[0] for match in re.finditer(rf"(?s).{{1,{size}}}[^ \t\n]{{0,{SPAN}}}", text))


def padded(rows: Sequence[list[int]], filler: int, device: torch.device) -> Tensor:
    length = max(map(len, rows))
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows], device=device)


def _backend(vocabulary: dict[str, int] | None, options: dict[str, Any]) -> Any:
    tokenizers = require("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(**options)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend
