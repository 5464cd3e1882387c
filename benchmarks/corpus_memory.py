"""The peak memory of preparing a parallel corpus of WMT's size, on generated text.

python benchmarks/corpus_memory.py [--pairs 4500000]
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from fastformer.recipes.translation.corpus import Corpus
from fastformer.recipes.translation.parallel import ParallelText
from fastformer.recipes.translation.recipe import RECIPES
from fastformer.recipes.translation.vocabulary import Vocabulary

WORD_TYPES = 1_000_000  # in each language, with Zipf's frequencies
MEAN_WORDS = 24


def generate(path: Path, lines: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    syllables = [c + v for c in "bdfghklmnprstvwz" for v in ("a", "e", "i", "o", "u", "en", "ür")]
    words = [
        "".join(syllables[i] for i in picks[: 1 + len(str(rank)) * 2 // 3])
        for rank, picks in enumerate(random.integers(len(syllables), size=(WORD_TYPES, 5)).tolist())
    ]
    lengths = 1 + np.random.default_rng(0).gamma(3, MEAN_WORDS / 3, lines).astype(int)
    with path.open("w", encoding="utf-8") as file:
        for chunk in np.array_split(lengths, 100):
            ranks = (WORD_TYPES ** random.random(chunk.sum())).astype(int)
            text, start = [words[rank] for rank in ranks.tolist()], 0
            for end in chunk.cumsum().tolist():
                file.write(" ".join(text[start:end]) + ".\n")
                start = end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4_500_000)
    pairs, recipe = parser.parse_args().pairs, RECIPES["base"]

    def report(stage: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
        print(f"{stage}: peak {peak / 1e9:.2f} GB, {time.process_time():.0f} CPU-s", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "source"), Path(folder, "target")
        with ProcessPoolExecutor(1) as apart:  # so that its memory does not count
            list(apart.map(generate, paths, (pairs, pairs), (1, 2)))
        report(f"{sum(path.stat().st_size for path in paths) / 1e9:.2f} GB of text")
        text = ParallelText(*paths)
        report("checked")
        vocabulary = Vocabulary.train(text.sample(), recipe.config.vocab_size)
        report(f"vocabulary of {len(vocabulary):,}")
        corpus = Corpus(text, vocabulary, recipe.max_length)
        report(f"{len(corpus.source.ids) + len(corpus.target.ids):,} tokens")
        report(f"{len(corpus.batches(recipe.batch_tokens, [0])):,} batches")


if __name__ == "__main__":
    main()
