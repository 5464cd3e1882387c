"""Validation metrics, in per cent: those that GLUE and the CoNLL shared tasks report."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from fastformer.models.folders import require

OUTSIDE = "O"
# B-PER, B_PER, PER-B, or B alone where all entities are of one kind.
_SPELLINGS = (
    re.compile(r"(?P<part>[BIMESLU])(?:[-_](?P<kind>.+))?"),
    re.compile(r"(?P<kind>.+)[-_](?P<part>[BIMESLU])"),
)


def score(names: Sequence[str], true: Any, given: Any, *, positive: int = 1) -> dict[str, float]:
    """A metric that is undefined, as a correlation with a constant is, counts as 0."""
    sklearn, scipy = require("sklearn.metrics"), require("scipy.stats")
    binary = {"labels": [positive], "average": "macro"}
    functions = {
        "accuracy": sklearn.accuracy_score,
        "f1": lambda *sides: sklearn.f1_score(*sides, **binary),
        "precision": lambda *sides: sklearn.precision_score(*sides, **binary),
        "recall": lambda *sides: sklearn.recall_score(*sides, **binary),
        "macro_f1": lambda *sides: sklearn.f1_score(*sides, average="macro"),
        "micro_f1": lambda *sides: sklearn.f1_score(*sides, average="micro"),
        "matthews": sklearn.matthews_corrcoef,
        "pearson": lambda *sides: scipy.pearsonr(*sides)[0] if len(true) > 1 else 0,
        "spearman": lambda *sides: scipy.spearmanr(*sides)[0],
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = {name: float(functions[name](true, given)) for name in names}
    return {name: 100 * value if value == value else 0.0 for name, value in values.items()}


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The kind, first word and last word of each, from IO, IOB1, IOB2, BIOES, BMES or BILOU tags.

    As in the CoNLL shared tasks, an I- tag that continues nothing begins an entity.
    """
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        match = next(filter(None, (spelling.fullmatch(tag) for spelling in _SPELLINGS)), None)
        part, kind = (match["part"], match["kind"] or "entity") if match else ("I", tag)
        if kind == OUTSIDE:
            part = OUTSIDE
        elif kind == open_kind and part in "IMEL":
            found[-1] = (kind, found[-1][1], index)
        else:
            found.append((kind, index, index))
        open_kind = kind if part in "BIM" else None
    return set(found)


def entity_scores(
    true: Iterable[Sequence[str]], given: Iterable[Sequence[str]]
) -> dict[str, float]:
    """From the tags of each sentence. An entity counts if its kind and ends match."""
    real, found = (
        {(index, entity) for index, tags in enumerate(side) for entity in entities(tags)}
        for side in (true, given)
    )
    spans = [*(real | found), None]  # the library refuses an empty list
    sides = ([int(span in side) for span in spans] for side in (real, found))
    return score(("f1", "precision", "recall"), *sides)
