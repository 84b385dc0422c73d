"""Compile the kernels that a script or a recorded workload needs, ahead of time and on all cores."""

from __future__ import annotations

import argparse

from flag_gems.cli.options import add_workload_arguments, read_workload
from flag_gems.runtime.concurrency.cores import cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT.py [-- ARGUMENTS] | WORKLOAD.json ...)"
    parser.add_argument("what", nargs="+", metavar="SCRIPT.py | WORKLOAD.json", help="a script is run once")
    add_workload_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from flag_gems.tuner import compiling, warmup

    machine = compiling.find_machine()
    calls = read_workload(arguments.what, arguments.save)
    return 0 if warmup.warm_up(calls, machine, arguments.jobs or cores()) else 1
