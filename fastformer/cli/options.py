"""What `bench` and `check` have in common: their options, and running workloads under them."""

import argparse
import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from fnmatch import fnmatchcase

import torch
from tqdm import tqdm

import fastformer as ff
from fastformer.bench.runner import Result
from fastformer.bench.workload import DTYPES, Workload
from fastformer.cli.torch_build import build_advice

Plan = Mapping[Workload, str | None]  # with the reason to leave a workload out


class UsageError(Exception):
    """A fault in the command line, shown without a traceback."""


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON to stdout")


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="run the workloads whose names contain one of these; * and ? are wildcards",
    )
    parser.add_argument("--list", action="store_true", help="list the workloads and stop")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="may be repeated")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--backend", default="auto", choices=("auto", "cpu", "cuda", "triton", "reference")
    )
    parser.add_argument("--threads", type=int, help="CPU threads (default: torch's)")
    add_json_argument(parser)


def chosen_dtypes(args: argparse.Namespace) -> list[torch.dtype]:
    return [DTYPES[name] for name in args.dtype or ()]


def set_up_device(args: argparse.Namespace) -> torch.device:
    if args.threads is not None:
        if args.threads < 1:
            raise UsageError(f"--threads must be at least 1, not {args.threads}")
        torch.set_num_threads(args.threads)
    name = args.device or ("cuda" if args.backend != "cpu" and torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if (f"{name}:0" if name == "cuda" else name) not in gpus:
        raise UsageError(f"--device {name} is not available; there is {', '.join(['cpu', *gpus])}")
    device = torch.device("cuda:0" if name == "cuda" else name)
    if advice := build_advice(device):
        raise UsageError(f"{advice}\nOr pass --device cpu.")
    return device


def matching(names: Collection[str], patterns: Sequence[str], hint: str) -> set[str]:
    """A pattern is any part of a name, with shell wildcards. With no pattern, all names match."""
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, f"*{pattern}*")}
        if not found:
            raise UsageError(f"no workload matches {pattern!r}; {hint}")
        chosen |= found
    return chosen


def select(plan: Plan, patterns: Sequence[str]) -> Plan:
    names = matching([w.name for w in plan], patterns, "see --list, and --dtype for more")
    return {workload: why for workload, why in plan.items() if workload.name in names}


def show(args: argparse.Namespace, data: object, text: str) -> None:
    if args.json:
        text = json.dumps(data, indent=2)
    # A narrow encoding must not cost the report of a long run.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def show_plan(args: argparse.Namespace, plan: Plan) -> None:
    data = [{"name": workload.name, "left_out": why} for workload, why in plan.items()]
    lines = (w.name + (f"  (left out: {why})" if why else "") for w, why in plan.items())
    show(args, data, "\n".join(lines))


def run_plan(
    plan: Plan, backend: str, device: torch.device, run: Callable[[Workload], Result]
) -> list[Result]:
    results = {w: Result(w.label, "skipped", why) for w, why in plan.items() if why}
    current_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    # Libraries print as they please, and stdout is for the report alone.
    with redirect_stdout(sys.stderr), ff.use_backend(backend), current_device:
        progress = tqdm([w for w in plan if w not in results], unit="workload", leave=False)
        for workload in progress:
            progress.set_description(workload.name)
            results[workload] = run(workload)
    return [results[workload] for workload in plan]


def exit_status(results: Sequence[Result]) -> int:
    return int(any(result.status == "failed" for result in results))
