"""Compile the kernels that a script or a recorded workload needs, ahead of time and on all cores."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="WORKLOAD.json", help="keep the calls that the script made")
    parser.add_argument("-j", "--jobs", type=positive(int), help="processes that compile; default: one for each core")


def is_workload(word: str) -> bool:
    return word.lower().endswith((".py", ".json")) or ("/" in word and Path(word).is_file())


def read_workload(words: Sequence[str], save_to: Path | None) -> list[Any]:
    """The calls in a workload's file, or those that a script makes when it is run with its arguments."""
    from flag_gems.tuner import recording, workload

    source, *rest = words
    if not source.lower().endswith(".json"):
        return recording.record_script(source, rest, save_to)
    if save_to or not all(each.lower().endswith(".json") for each in rest):
        raise ValueError(f"{source} is a recorded workload, so only further workloads can follow it, and no --save")
    return [call for each in words for call in workload.load(Path(each))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT.py [-- ARGUMENTS] | WORKLOAD.json ...)"
    parser.add_argument("what", nargs="+", metavar="SCRIPT.py | WORKLOAD.json", help="a script is run once")
    add_workload_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from flag_gems.tuner import compiling, warmup

    machine = compiling.find_machine()
    calls = read_workload(arguments.what, arguments.save)
    return 0 if warmup.warm_up(calls, machine, arguments.jobs or compiling.cores()) else 1
