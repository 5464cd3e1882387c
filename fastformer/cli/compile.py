"""Compile the usual GPU kernels for one architecture into the cache, with no GPU, and list them."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from tqdm import tqdm

from fastformer.backends import triton
from fastformer.backends.cuda import cache, cards, launch, nvrtc
from fastformer.backends.cuda.backend import usual_variants
from fastformer.backends.cuda.variant import Variant
from fastformer.cli.options import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=_architecture,
        help="such as sm_60 for a P100 or sm_75 for a T4 (default: the present card's)",
    )
    parser.add_argument("--json", action="store_true", help="print the list as a JSON array")


def run(args: argparse.Namespace) -> int:
    architecture = args.arch or _present_architecture()
    try:
        version = nvrtc.compiler(architecture).version
        kernels = _compile(architecture)
    except RuntimeError as error:
        print(f"fastformer compile: {error}", file=sys.stderr)
        return 1
    if args.json:
        print(json.dumps(kernels, indent=2))
    else:
        print(_table(kernels))
        print(f"\n{len(kernels)} kernels for sm_{architecture}; NVRTC {version} filled", end=" ")
        print(cache.directory())
    return 0


def _architecture(text: str) -> int:
    try:
        return cards.parse_architecture(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _present_architecture() -> int:
    if torch.version.hip or not torch.cuda.is_available():
        raise UsageError("there is no NVIDIA card here, so name one, as in --arch sm_60")
    return launch.architecture(torch.device("cuda", torch.cuda.current_device()))


def _compile(architecture: int) -> list[dict[str, Any]]:
    def describe(variant: Variant) -> dict[str, Any]:
        variant = nvrtc.without_spills(variant, architecture)
        binary = nvrtc.build(variant, architecture)
        return {
            "kernel": variant.name,
            "op": variant.op,
            "dtype": str(variant.dtype).removeprefix("torch."),
            "head_size": variant.head_size,
            "registers": binary.registers,
            "spill_bytes": binary.spill_bytes,
            "shared_bytes": binary.shared_bytes,
        }

    variants = usual_variants(architecture)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, 16)) as pool:
        described = pool.map(describe, variants)
        shown = tqdm(described, total=len(variants), disable=None, leave=False)
        kernels = list({kernel["kernel"]: kernel for kernel in shown}.values())
    return kernels + triton.compile_usual_variants(architecture)


def _table(kernels: list[dict[str, Any]]) -> str:
    """Words to the left and numbers to the right."""
    columns = []
    for key, first in kernels[0].items():
        cells = [key, *("-" if kernel[key] is None else str(kernel[key]) for kernel in kernels)]
        align = str.ljust if isinstance(first, str) else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(row) for row in zip(*columns, strict=True))
