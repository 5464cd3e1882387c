"""`fastformer check`."""

import argparse

from fastformer.backends import choice
from fastformer.bench import catalog, half2, machine, report, runner, tables
from fastformer.bench.workload import DTYPES
from fastformer.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_workload_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device = options.set_up_device(args)
    dtypes = options.chosen_dtypes(args) or DTYPES.values()
    workloads = (
        w for dtype in dtypes for w in (*catalog.checks(dtype), *half2.checks(device, dtype))
    )
    plan = options.select(dict.fromkeys(workloads), args.patterns)
    if args.list:
        options.show_plan(args, plan)
        return 0

    with choice.kernels_first():
        results = options.run_plan(plan, args.backend, device, lambda w: runner.check(w, device))
    facts = machine.describe(device)
    options.show(args, report.as_data(facts, results), tables.check_text(facts, results))
    return options.exit_status(results)
