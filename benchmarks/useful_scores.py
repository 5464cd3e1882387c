"""The share of attention's computed scores that are useful, on an epoch of real sentences.

    python benchmarks/useful_scores.py --data glue/SST-2

It asks each back end which tiles a batch gets, and counts those that hold a token. Needs no GPU,
and says nothing of speed.
"""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from fastformer.backends import lengths
from fastformer.backends.cuda import tiles
from fastformer.backends.reference.attention import Inputs
from fastformer.backends.triton.tiles import attention_tiles
from fastformer.cli import bench_data

Batch = Sequence[int]
Shapes = list[tuple[int, int]]  # queries by keys, for each kernel of a training step


def cuda_shapes(architecture: int, dtype: torch.dtype) -> Callable[[int, bool], Shapes]:
    def shapes(head_size: int, short: bool) -> Shapes:
        row = tiles.choose(architecture, dtype, head_size)
        return [row.tiles(direction, short)[0][1:3] for direction in tiles.DIRECTIONS]

    return shapes


def triton_shapes(architecture: int, dtype: torch.dtype) -> Callable[[int, bool], Shapes]:
    def shapes(head_size: int, short: bool) -> Shapes:
        kernels = attention_tiles(architecture, dtype, head_size, extras=1, short=short)  # dropout
        return [each[:2] for each in (kernels.forward, kernels.query, kernels.key)]

    return shapes


CARDS = {
    "P100, P40, V100 (CUDA, FMA)": cuda_shapes(60, torch.float16),
    "T4, fp16 (CUDA, tensor cores)": cuda_shapes(75, torch.float16),
    "A100, A10, L4, half precision (Triton)": triton_shapes(80, torch.bfloat16),
    "H100, half precision (Triton)": triton_shapes(90, torch.bfloat16),
    "sm_80 and later, fp32 (Triton)": triton_shapes(80, torch.float32),
}


def is_short(batch: Batch, packed: bool) -> bool:
    """As the plans decide it, with the hint that `skip_padding` gives."""
    longest = max(batch)
    if not packed:
        rows = torch.empty(len(batch), 1, longest, 0)
        return lengths.are_short(Inputs(rows, rows, rows))
    rows, offsets = torch.empty(sum(batch), 1, 0), torch.empty(len(batch) + 1)
    inputs = Inputs(rows, rows, rows, None, None, None, offsets, offsets, None, longest, longest)
    return lengths.are_short(inputs)


def computed_scores(batch: Batch, packed: bool, queries: int, keys: int) -> int:
    """Tiles of padded keys are skipped, and those of padded queries are not."""
    rows = batch if packed else [max(batch)] * len(batch)
    count = sum(
        -(-down // queries) * -(-across // keys) for down, across in zip(rows, batch, strict=True)
    )
    return count * queries * keys


def useful_shares(
    batches: Sequence[Batch], packed: bool, shapes: Sequence[Shapes]
) -> Iterator[float]:
    """For each kernel, given each batch's shapes."""
    useful = sum(length * length for batch in batches for length in batch)
    for kernel in zip(*shapes, strict=True):
        pairs = zip(batches, kernel, strict=True)
        yield useful / sum(computed_scores(batch, packed, *shape) for batch, shape in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds a train.tsv like SST-2's")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--head-size", type=int, default=64)
    parser.set_defaults(quick=False)
    arguments = parser.parse_args()
    sentences, size = list(bench_data.sentences(arguments)), arguments.batch_size
    random.Random(0).shuffle(sentences)
    batches = [sentences[start : start + size] for start in range(0, len(sentences), size)]
    print(f"{len(batches)} batches, {sum(sentences) / len(sentences):.1f} tokens a sentence")
    print("Each cell has the forward kernel, then the backward ones.\n")

    print("| Cards | Packed | Padded | Packed, in the large tiles |\n|---|---|---|---|")
    columns = [(packed, [is_short(batch, packed) for batch in batches]) for packed in (True, False)]
    columns.append((True, [False] * len(batches)))
    for name, shapes in CARDS.items():
        cells = [name]
        for packed, shorts in columns:
            taken = [shapes(arguments.head_size, short) for short in shorts]
            cells.append(
                ", ".join(f"{share:.1%}" for share in useful_shares(batches, packed, taken))
            )
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
