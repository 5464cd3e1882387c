"""Labelled brackets, by the rules of EVALB's COLLINS.prm (Sekine and Collins), in per cent."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import mode

from fastformer.recipes.parsing.trees import Span, Tree

_PUNCTUATION = frozenset((",", ":", "``", "''", "."))
_SAME_AS = {"PRT": "ADVP"}


def score(true: Iterable[Tree], given: Iterable[Tree]) -> dict[str, float]:
    """The true tags say what is punctuation, so no sentence is left out for a difference there."""
    matched = wanted = offered = sentences = exact = words = tagged = 0
    for gold, guess in zip(true, given, strict=True):
        counts = [tag not in _PUNCTUATION for tag in gold.tags]
        place = [0, *accumulate(counts)]
        real, found = (
            Counter(
                (_SAME_AS.get(label, label), place[start], place[end])
                for label, start, end in tree.spans
                if place[start] < place[end]
            )
            for tree in (gold, guess)
        )
        matched += (real & found).total()
        wanted, offered = wanted + real.total(), offered + found.total()
        sentences, exact = sentences + 1, exact + (real == found)
        words += place[-1]
        tagged += sum(c and a == b for c, a, b in zip(counts, gold.tags, guess.tags, strict=True))
    shares = {
        "f1": (2 * matched, wanted + offered),
        "precision": (matched, offered),
        "recall": (matched, wanted),
        "exact_match": (exact, sentences),
        "tag_accuracy": (tagged, words),
    }
    return {name: 100 * part / max(1, whole) for name, (part, whole) in shares.items()}


def right_branching(trees: Sequence[Tree], like: Sequence[Tree]) -> list[Tree]:
    """Each has a constituent from every word but the last to the end.

    The whole sentence and the others each get the label that is commonest there in `like`.
    """
    ending = [span for tree in like for span in tree.spans if span.end >= _last_word(tree)]
    whole = mode([span.label for span in ending if not span.start] or ["S"])
    inner = mode([span.label for span in ending if span.start] or [whole])
    return [
        tree._replace(
            spans=[
                Span(inner if start else whole, start, len(tree.words))
                for start in range(max(1, _last_word(tree) - 1))
            ]
        )
        for tree in trees
    ]


def _last_word(tree: Tree) -> int:
    """Where the sentence ends, without its final punctuation."""
    return max((i for i, tag in enumerate(tree.tags, 1) if tag not in _PUNCTUATION), default=0)
