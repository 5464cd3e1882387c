"""Counts the instructions of attention's main loops in the disassembly. Needs no GPU.

    python benchmarks/count_instructions.py --arch sm_60

It needs NVRTC and nvdisasm 12 (conda-forge's cuda-nvdisasm), on the PATH or named by $NVDISASM.
A count says what a thread issues for one tile of scores. It is not a speed.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from fastformer.backends.cuda import attention_variants, cards, nvrtc, tiles
from fastformer.backends.cuda.attention_variants import OptionSet, TiledVariant
from fastformer.backends.cuda.variant import Variant

_REGISTERS = 65536  # of an SM
_LABEL = re.compile(r"^(\.L\w+):")
_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s*\{?\s*(@!?\w+\s+)?([A-Z][A-Z0-9_]*)(.*)")
_TARGET = re.compile(r"`\((\.L\w+)\)")
_PRODUCT_FMAS = 128  # no other loop has nearly as many


class Listing(NamedTuple):
    opcodes: list[str]  # a LOP3 that XORs three words, as only Philox does, is called XOR3
    branches: dict[int, int]  # from an instruction's index to its target's
    jumps: set[int]  # the branches that are always taken
    stalled: set[int]  # the FMAs that meet a register bank conflict on Pascal


class Counts(NamedTuple):
    interior: Counter[str]  # for a tile that no mask touches, without dropout
    dropout: Counter[str]  # the same with dropout
    edge: Counter[str]  # with dropout, for a tile on the edge of every mask
    stalled: int  # FMAs of the products


def find_nvdisasm() -> str | None:
    return shutil.which(os.environ.get("NVDISASM", "nvdisasm"))


def disassemble(cubin: bytes) -> str:
    program = find_nvdisasm()
    if program is None:
        raise RuntimeError("nvdisasm is missing: put it on the PATH or name it in $NVDISASM")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run(
            [program, "--print-code", path], capture_output=True, text=True, check=True
        ).stdout


def _sources(operands: str) -> list[tuple[int, bool] | None]:
    """For each source, its register and whether that is kept for the next instruction."""
    registers = (re.search(r"\bR(\d+)(\.reuse)?", operand) for operand in operands.split(",")[1:])
    return [(int(found[1]), bool(found[2])) if found else None for found in registers]


def _has_bank_conflict(operands: str, previous_operands: str) -> bool:
    """A model: register n is in bank n % 4, and one kept from the last FMA is not read again."""
    kept = dict(enumerate(_sources(previous_operands)))
    sources = enumerate(_sources(operands))
    read = {source[0] for slot, source in sources if source and kept.get(slot) != (source[0], True)}
    return len({register % 4 for register in read}) < len(read)


def parse(text: str) -> Listing:
    opcodes: list[str] = []
    labels, targets, jumps, stalled, last_fma = {}, {}, set(), set(), ""
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            predicate, opcode, operands = instruction.groups()
            if opcode == "BRA" and (target := _TARGET.search(operands)):
                targets[len(opcodes)] = target[1]
                if not predicate and "," not in operands and operands.startswith(" "):
                    jumps.add(len(opcodes))
            if opcode == "FFMA":
                if _has_bank_conflict(operands, last_fma):
                    stalled.add(len(opcodes))
                last_fma = operands
            opcodes.append("XOR3" if opcode == "LOP3" and ", 0x96" in operands else opcode)
    return Listing(opcodes, {at: labels[label] for at, label in targets.items()}, jumps, stalled)


def count(listing: Listing, fmas_per_product_loop: int, scores_per_thread: int) -> Counts:
    """The longest ways through the main loop, which is the shortest that holds every product.

    An FMA product is an inner loop, which runs as often as it takes to issue its share of FMAs.
    """

    def tally(span: range) -> Counter[str]:
        return Counter(listing.opcodes[span.start : span.stop])

    loops = [range(to, at + 1) for at, to in listing.branches.items() if to <= at]
    busy = [loop for loop in loops if tally(loop)["FFMA"] >= _PRODUCT_FMAS]
    products = [loop for loop in busy if not tally(loop)["BAR"]]
    work = [index for index, opcode in enumerate(listing.opcodes) if opcode == "HMMA"]
    work += [loop.start for loop in products]
    outer = [loop for loop in loops if tally(loop)["BAR"] and all(index in loop for index in work)]
    if not (work and outer):
        raise ValueError("found no main loop around the products")
    main = min(outer, key=len)

    repeats: Counter[str] = Counter()
    stalled = 0
    for loop in products:
        trips, rest = divmod(fmas_per_product_loop, tally(loop)["FFMA"])
        if rest:
            raise ValueError(f"a product loop has {tally(loop)['FFMA']} FMAs, which fits no tile")
        for _ in range(trips - 1):
            repeats += tally(loop)
        stalled += trips * len(listing.stalled.intersection(loop))

    ahead = {at: to for at, to in listing.branches.items() if at in main and at < to < main.stop}
    cuts = sorted({main.start, main.stop, *ahead.values(), *(at + 1 for at in ahead)})

    def role(block: Counter[str]) -> str:
        if block["XOR3"] >= scores_per_thread:
            return "dropout"
        selects = block["SEL"] + block["FSEL"]
        return "mask" if selects >= scores_per_thread and not block["BAR"] + block["MUFU"] else ""

    def longest(*avoided: str) -> Counter[str]:
        """Among the ways that meet the fewest blocks in these roles."""
        onward = {main.stop: (0, repeats)}
        for start, stop in reversed(list(pairwise(cuts))):
            exits = [ahead[stop - 1]] if stop - 1 in ahead else []
            exits += [] if exits and stop - 1 in listing.jumps else [stop]
            met, rest = min(map(onward.get, exits), key=lambda way: (way[0], -way[1].total()))
            block = tally(range(start, stop))
            onward[start] = met + (role(block) in avoided), block + rest
        return onward[main.start][1]

    return Counts(longest("mask", "dropout"), longest("mask"), longest(), stalled)


def main_loop(variant: TiledVariant, architecture: int) -> Counts:
    listing, tile = parse(disassemble(nvrtc.build(variant, architecture).cubin)), variant.tile
    scores_per_thread = tile.queries * tile.keys // variant.threads
    return count(listing, scores_per_thread * tile.panel, scores_per_thread)


def share(counts: Counter[str], opcode: str) -> float:
    return counts[opcode] / counts.total()


def resident_warps(variant: Variant, architecture: int) -> int:
    """As registers and shared memory allow. Both are given out in units of 256."""
    binary, warps = nvrtc.build(variant, architecture), variant.threads // 32
    by_registers = _REGISTERS // (-(-binary.registers // 8) * 256) // 4 * 4 // warps
    shared_bytes = -(-binary.shared_bytes // 256) * 256 + (1024 if architecture >= 80 else 0)
    by_shared = cards.card(architecture).shared_per_multiprocessor // shared_bytes
    return min(by_registers, by_shared) * warps


def chosen(
    architecture: int,
    dtype: torch.dtype,
    head_size: int,
    direction: tiles.Direction,
    short: bool,
    options: OptionSet,
) -> TiledVariant:
    """What a card would run."""
    row = tiles.choose(architecture, dtype, head_size)
    choices = row.tiles(direction, short)
    first = attention_variants.tiled(direction, dtype, row.head_size, choices, options)
    return nvrtc.without_spills(first, architecture)


def loop_cells(variant: TiledVariant, architecture: int) -> list[object]:
    *paths, stalled = main_loop(variant, architecture)
    opcode = "FFMA" if variant.tile.product == "fma" else "HMMA"
    cells = [f"{paths[0][opcode]} {opcode}"]
    cells += [f"{counts.total()} ({share(counts, opcode):.1%})" for counts in paths]
    return [*cells, f"{stalled / paths[0]['FFMA']:.1%}" if architecture < 70 else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", type=cards.parse_architecture, default=60)
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--head-sizes", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--kernels", nargs="+", choices=get_args(OptionSet), default=["plain"])
    arguments = parser.parse_args()
    architecture, dtype = arguments.arch, getattr(torch, arguments.dtype)

    print(
        "| Head | Pass | Kernel | Tile | Registers | Spill bytes | Shared KB | Warps an SM ", end=""
    )
    print("| Products | No dropout | Dropout | On an edge | Bank conflicts |\n|" + "---|" * 13)
    for head_size, direction, short, options in product(
        arguments.head_sizes, tiles.DIRECTIONS, (False, True), arguments.kernels
    ):
        variant = chosen(architecture, dtype, head_size, direction, short, options)
        binary, tile = nvrtc.build(variant, architecture), variant.tile
        cells = [variant.head_size, direction, options, f"{tile.queries}×{tile.keys}"]
        cells += [binary.registers, binary.spill_bytes, binary.shared_bytes // 1024]
        cells += [resident_warps(variant, architecture)]
        # The way through any other kernel depends on the call's options.
        cells += loop_cells(variant, architecture) if options == "plain" else [""] * 5
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
