"""Times attention's candidate tiles on this card, and prints the best for tiles.TABLE.

    python benchmarks/sweep_tiles.py --dtype float16 --head-sizes 64 128 --dropout 0.1

With `--shape 32 12 20` it finds the tiles for short sequences.
A candidate is timed only if it compiles and gives the results of the table's tile.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from statistics import median
from unittest import mock

import torch
from torch import Tensor

from fastformer.backends import lengths
from fastformer.backends.cuda import BACKEND, cards, launch, tiles
from fastformer.backends.cuda.tiles import Direction, Row, Tile
from fastformer.backends.reference.attention import (
    UNBOUNDED,
    Inputs,
    Options,
    Request,
    empty_outputs,
)
from fastformer.bench.timing import time_in_turn


def candidates(row: Row, direction: Direction, architecture: int) -> Iterator[Tile]:
    """Those that fit the card and its registers. The kernels' static assertions refuse the rest."""
    product, sizes = row.tiles(direction)[0].product, (32, 64, 128)
    panels = [panel for panel in (32, 64) if panel <= row.head_size] if product == "fma" else [0]
    for queries, keys, warps, panel in itertools.product(sizes, sizes, (2, 4, 8), panels):
        tile, threads = Tile(product, queries, keys, warps, panel), 32 * warps
        sums = (queries if direction == "forward" else 2 * keys) * row.head_size // threads
        shared_bytes = tile.shared_bytes(direction, row.head_size)
        if (
            8 <= queries * keys // threads <= 64
            and sums <= 128
            and (direction == "backward" or queries >= 16 * warps)
            and shared_bytes <= cards.card(architecture).shared_per_block
        ):
            yield tile


class Workload:
    def __init__(self, inputs: Inputs, options: Options, row: Row) -> None:
        self.inputs, self.request, self.row = inputs, Request.of(inputs, options), row
        self.outputs = empty_outputs(
            inputs.query, inputs.value, self.request.dtype != torch.float32
        )
        self.grad_out = torch.randn_like(self.outputs[0])
        self.grads = [torch.empty_like(tensor) for tensor in inputs[:3]]

    def usual(self, direction: Direction) -> Tile:
        return self.row.tiles(direction, lengths.are_short(self.inputs))[0]

    def runner(self, direction: Direction, tile: Tile) -> Callable[[], list[Tensor]]:
        with mock.patch.object(tiles, "TABLE", (self.row._replace(**{direction: (tile,)}),)):
            plan = BACKEND.plan(self.request)

        def run() -> list[Tensor]:
            if direction == "forward":
                plan.forward(self.inputs, *self.outputs)
                return [self.outputs[0]]
            plan.backward(self.inputs, *self.outputs, self.grad_out, *self.grads, None)
            return self.grads

        return run

    def fault(self, direction: Direction, tile: Tile) -> str | None:
        """Why the tile cannot be used, or None."""
        self.runner("forward", self.usual("forward"))()
        results = self.runner(direction, self.usual(direction))()
        expected = [result.clone() for result in results]
        for result in results:
            result.fill_(torch.nan)
        try:
            self.runner(direction, tile)()
        except RuntimeError as error:
            return str(error).splitlines()[0]
        tolerance = max(1e-5, 4 * torch.finfo(self.grad_out.dtype).eps)
        for result, wanted in zip(results, expected, strict=True):
            if not (result - wanted).abs().max() <= tolerance * wanted.abs().max():
                return "WRONG RESULTS"
        return None


def fastest(workload: Workload, direction: Direction, seconds: float) -> Tile:
    device = workload.inputs.query.device
    usable = {}
    for tile in candidates(workload.row, direction, launch.architecture(device)):
        if fault := workload.fault(direction, tile):
            print(f"  {direction} {tile}: {fault}")
        else:
            usable[str(tile)] = tile
    workload.runner("forward", workload.usual("forward"))()
    runs = {name: workload.runner(direction, tile) for name, tile in usable.items()}
    samples = time_in_turn(runs, device, seconds, least_rounds=3)
    ranking = sorted(samples, key=lambda name: median(samples[name]))
    for name in ranking:
        note = " (in the table)" if usable[name] == workload.usual(direction) else ""
        print(f"  {direction} {name}: {1000 * median(samples[name]):.3f} ms{note}")
    return usable[ranking[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument(
        "--head-sizes", type=int, nargs="+", choices=tiles.HEAD_SIZES, default=[32, 64, 128]
    )
    parser.add_argument("--shape", type=int, nargs=3, default=[8, 12, 1024], help="B H L")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--seconds", type=float, default=5.0, help="of timing for each pass")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "the sweep needs an NVIDIA card; count_instructions.py needs none\n")

    device = torch.device("cuda", torch.cuda.current_device())
    architecture, dtype = launch.architecture(device), getattr(torch, arguments.dtype)
    print(f"{torch.cuda.get_device_name(device)}, sm_{architecture}, torch {torch.__version__}")
    for head_size in arguments.head_sizes:
        print(f"head size {head_size}")
        query, key, value = torch.randn(3, *arguments.shape, head_size, device=device, dtype=dtype)
        inputs = Inputs(
            query,
            key,
            value,
            seed=torch.ones(1, dtype=torch.int64, device=device) if arguments.dropout else None,
        )
        options = Options(
            window_right=0 if arguments.causal else UNBOUNDED,
            scale=head_size**-0.5,
            dropout_p=arguments.dropout,
        )
        workload = Workload(inputs, options, tiles.choose(architecture, dtype, head_size))
        for direction in tiles.DIRECTIONS:
            print(f"fastest {direction}: {fastest(workload, direction, arguments.seconds)}")


if __name__ == "__main__":
    main()
