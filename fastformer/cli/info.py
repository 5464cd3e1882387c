"""`fastformer info`."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

import fastformer as ff
from fastformer.backends import choice, precision, verdicts
from fastformer.backends.interface import Kind, bound
from fastformer.bench import catalog, layers, machine, tables
from fastformer.bench.workload import DTYPE_NAMES
from fastformer.cli import options
from fastformer.cli.torch_build import build_advice

_BATCH, _HEADS, _LENGTH, _HEAD_SIZE = 4, 12, 512, 64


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
    cards = [gpu for gpu in gpus if not advice[gpu]]
    chosen = [row for device in (cpu, *cards) for row in _choices(device)]
    for card in cards:
        dtype, reason = precision.fastest(card)
        facts[f"training_on_{card}"] = f"{DTYPE_NAMES[dtype]} ({reason})"
    timed = [{"device": str(card)} | v._asdict() for card in cards for v in verdicts.stored(card)]

    header = ("device", "dtype", "call", "back end", "reason")
    parts = [tables.table(header, [list(row.values()) for row in chosen], len(header))]
    if timed:
        parts.append(tables.table(("device", "timed", "winner", "µs"), [*map(_cells, timed)], 4))
    data = {"machine": facts, "backends": chosen, "verdicts": timed, "problems": problems}
    options.show(args, data, "\n\n".join([tables.facts_text(facts), *parts, *problems]))
    return 0


def _cells(verdict: dict[str, Any]) -> list[str]:
    times = ", ".join(f"{name} {1e6 * each:,.0f}" for name, each in verdict["seconds"].items())
    return [verdict["device"], verdict["subject"], verdict["winner"], times]


def _choices(device: torch.device) -> Iterator[dict[str, Any]]:
    for dtype in catalog.usual_dtypes(device):
        found = dict(_attention(device, dtype))
        for op, file in layers.described_ops().items():
            found[op] = choice.select(Kind(op, device, dtype, 0, file.USUAL_FEATURES))
        for call, (backend, reason) in found.items():
            names = {"device": str(device), "dtype": DTYPE_NAMES[dtype], "call": call}
            yield names | {"backend": backend, "reason": reason}


def _attention(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, choice.Choice]]:
    """Its back end goes by the sizes too, so this makes typical calls of a training step."""
    tokens = torch.zeros(_BATCH * _LENGTH, _HEADS, _HEAD_SIZE, dtype=dtype, device=device)
    heads = tokens.requires_grad_().unflatten(0, (_BATCH, _LENGTH)).transpose(1, 2)
    mask = torch.ones(_BATCH, 1, 1, _LENGTH, dtype=torch.bool, device=device)
    offsets = torch.arange(_BATCH + 1, device=device) * _LENGTH
    with ff.trace() as calls:
        ff.attention(heads, heads, heads)
        ff.attention(heads, heads, heads, mask=mask, dropout_p=0.1)
        longest = bound(_LENGTH)
        ff.packed_attention(tokens, tokens, tokens, offsets, max_seqlen_q=longest, dropout_p=0.1)
    names = "attention", "attention with a mask and dropout", "packed_attention"
    for name, call in zip(names, calls, strict=True):
        yield name, choice.Choice(call.backend, call.reason)
