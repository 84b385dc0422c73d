"""Find the fastest configs, and where stock is faster, for chosen ops or for the calls that a script makes."""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

from flag_gems.cli.options import add_workload_arguments, is_workload, positive, read_workload
from flag_gems.runtime.concurrency.cores import cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [NAME ...] [SCRIPT.py [-- ARGUMENTS] | WORKLOAD.json]"
    parser.add_argument(
        "what",
        nargs="*",
        metavar="NAME",
        help="ops, benchmark suites, or the starts of benchmarks' names. Before a script or a workload: only these ops",
    )
    add_workload_arguments(parser)
    parser.add_argument("--seconds", type=positive(float), default=math.inf, help="stop after about this long")
    parser.add_argument("--again", action="store_true", help="measure anew what an earlier run has measured")
    parser.add_argument("--wide", action="store_true", help="search the wider spaces, as USE_FLAGTUNE=1 does")
    parser.add_argument("--compile-only", action="store_true", help="fill Triton's cache for a later run; time nothing")
    parser.add_argument("--measurements", type=Path, metavar="FOLDER", help="keep every timing here, not in the cache")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="update the rule files there from the timings")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.what and not arguments.export:
        raise ValueError("say what to tune: ops such as `softmax`, a suite such as `memory`, or a script")
    from flag_gems.tuner import compiling, export, session

    if arguments.export and not arguments.export.is_dir():
        raise ValueError(f"--export: there is no folder {arguments.export}")
    status = _tune(arguments) if arguments.what else 0
    if arguments.export:
        export.export(arguments.measurements or session.measurements_of(compiling.find_machine()), arguments.export)
    return status


def _tune(arguments: argparse.Namespace) -> int:
    from flag_gems.runtime.configs import spaces
    from flag_gems.tuner import choosing, compiling, subjects
    from flag_gems.tuner.session import OutOfTime, Session

    if arguments.wide:
        spaces.widened = frozenset([spaces.EVERY_NAME])
    machine = compiling.find_machine()
    if machine.triton_target is None:
        print("flag-gems: these are the interpreter's times, which say nothing about a GPU", file=sys.stderr)
    split = next((at for at, word in enumerate(arguments.what) if is_workload(word)), len(arguments.what))
    names, source = arguments.what[:split], arguments.what[split:]
    if arguments.save and not source:
        raise ValueError("--save keeps what a script called, and no script is given")
    calls = choosing.only(read_workload(source, arguments.save), names) if source else None
    workers = arguments.jobs or cores()
    session = Session(machine, arguments.seconds, workers, arguments.measurements, arguments.again)
    try:
        session.tune(subjects.from_calls(calls) if calls else choosing.by_name(names, session), arguments.compile_only)
    except (OutOfTime, KeyboardInterrupt) as stop:
        print("stopped early. What was measured is kept, and the same command carries on from there")
        if isinstance(stop, KeyboardInterrupt):
            return 130
    return 1 if session.failures else 0
