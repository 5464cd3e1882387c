"""`fastformer bench`."""

import argparse
import importlib
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastformer.bench import catalog, chart, machine, report, runner, tables
from fastformer.bench.runner import Result
from fastformer.bench.workload import Label
from fastformer.cli import bench_data, bench_model, options
from fastformer.cli.options import UsageError

Report = tuple[dict[str, Any], list[Result]]  # the machine's facts, and the rows
_FOR_SAVED_REPORTS = ("patterns", "json", "plot", "load")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_workload_arguments(parser)
    parser.add_argument("--quick", action="store_true", help="a small set, in under a minute")
    parser.add_argument(
        "--seconds",
        type=float,
        help="how long to time each workload, beyond a few rounds (default: 1.5; quick: 0.7)",
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="BASELINE",
        help="leave out a baseline, such as torch.compile; may be repeated",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=f"also draw attention's speed-up and memory by length ({', '.join(chart.SUFFIXES)})",
    )
    parser.add_argument(
        "--load",
        type=Path,
        metavar="REPORT",
        help="show or draw a report saved from --json, and time nothing",
    )
    bench_data.add_arguments(parser)
    bench_model.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        _check_can_draw(args)
    if args.load:
        facts, results = _load(args)
        _check_drawable(args, (result.label for result in results if report.speedups(result)))
    elif timed := _time(args):
        facts, results = timed
    else:
        return 0

    options.show(args, report.as_data(facts, results), tables.benchmark_text(facts, results))
    if args.plot:
        try:
            chart.save(facts, results, args.plot)
        except Exception as error:  # the report is out, and should not scroll away
            print(f"could not draw {args.plot}: {runner.first_line(error)}", file=sys.stderr)
            return 1
    return options.exit_status(results)


def _time(args: argparse.Namespace) -> Report | None:
    """None if the workloads were only to be listed."""
    seconds = (0.7 if args.quick else 1.5) if args.seconds is None else args.seconds
    if not 0 <= seconds < math.inf:
        raise UsageError(f"--seconds must be finite and not negative, not {seconds}")
    device = options.set_up_device(args)
    if (offered := bench_model.plan(args)) is None:
        data = bench_data.sentences(args), bench_data.pairs(args)
        offered = catalog.benchmarks(device, options.chosen_dtypes(args), args.quick, *data)
    plan = options.select(offered, args.patterns)
    baselines = sorted({name for workload in plan for name in workload.baselines(device)})
    for name in args.without:
        if name not in baselines:
            raise UsageError(f"--without {name}: the baselines here are {', '.join(baselines)}")
    if args.list:
        options.show_plan(args, plan)
        return None
    to_run = [workload for workload, left_out in plan.items() if not left_out]
    _check_drawable(args, (w.label for w in to_run if {*w.baselines(device)} - {*args.without}))

    results = options.run_plan(
        plan, args.backend, device, lambda w: runner.benchmark(w, device, seconds, args.without)
    )
    runner.share_highest_peaks(results)
    return machine.describe(device) | bench_data.origins(args, plan), results


def _load(args: argparse.Namespace) -> Report:
    add_arguments(parser := argparse.ArgumentParser())
    for name, default in vars(parser.parse_args([])).items():
        if name not in _FOR_SAVED_REPORTS and getattr(args, name) != default:
            raise UsageError(f"--load times nothing, so it takes no --{name}")
    try:
        facts, results = report.from_data(json.loads(args.load.read_bytes()))
        tables.benchmark_text(facts, results)  # which meets any field of the wrong type
    except OSError as error:
        raise UsageError(f"--load {args.load}: {error.strerror}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"{args.load} is no report of `bench --json` ({cause})") from error
    names = [result.label.name for result in results]
    chosen = options.matching(names, args.patterns, f"see --load {args.load} alone")
    return facts, [result for result in results if result.label.name in chosen]


def _check_can_draw(args: argparse.Namespace) -> None:
    path = args.plot
    if args.list:
        raise UsageError("--list times nothing, so it takes no --plot")
    if path.suffix.lower() not in chart.SUFFIXES:
        raise UsageError(f"--plot {path}: the name must end in {', '.join(chart.SUFFIXES)}")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        advice = "pip install 'fastformer[plot]'"
        raise UsageError(f"--plot needs matplotlib ({error}): {advice}") from error
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise UsageError(f"--plot {path}: {error.strerror}") from error


def _check_drawable(args: argparse.Namespace, compared: Iterable[Label]) -> None:
    if args.plot and not chart.drawable(compared):
        raise UsageError(f"--plot: {chart.NOTHING_TO_DRAW}")
