"""`fastformer info`."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

from fastformer.backends import choice
from fastformer.bench import catalog, layers, machine, tables
from fastformer.bench.workload import DTYPE_NAMES
from fastformer.cli import options
from fastformer.cli.torch_build import build_advice

# Typical calls: the op, its features, and whether torch's own attention could run it.
_ATTENTION_CALLS = {
    "attention": ("attention", (), True),
    "attention with a mask and dropout": ("attention", ("dropout", "mask"), True),
    "packed_attention": ("attention", ("dropout", "packed"), False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    cpu = torch.device("cpu")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    facts = machine.describe(cpu)
    facts["instruction_sets_available"] = ", ".join(machine.cpu_kernels().instruction_sets)
    facts |= {str(gpu): machine.gpu_name(gpu) for gpu in gpus} or {"gpu": "none that torch can use"}
    advice = {gpu: build_advice(gpu) for gpu in gpus}
    problems = list(dict.fromkeys(filter(None, advice.values())))
    chosen = [row for device in (cpu, *gpus) if not advice.get(device) for row in _choices(device)]

    header = ("device", "dtype", "call", "back end", "reason")
    table = tables.table(header, [list(row.values()) for row in chosen], len(header))
    data = {"machine": facts, "backends": chosen, "problems": problems}
    options.show(args, data, "\n\n".join([tables.facts_text(facts), table, *problems]))
    return 0


def _choices(device: torch.device) -> Iterator[dict[str, Any]]:
    others = {op: (op, file.USUAL_FEATURES, False) for op, file in layers.described_ops().items()}
    for dtype in catalog.usual_dtypes(device):
        for call, (op, features, torch_can_run) in (_ATTENTION_CALLS | others).items():
            head_size = 64 if op == "attention" else 0
            backend, reason = choice.choose(
                "auto", None, torch_can_run, op, device, dtype, head_size, features
            )
            yield {
                "device": str(device),
                "dtype": DTYPE_NAMES[dtype],
                "call": call,
                "backend": backend,
                "reason": reason,
            }
