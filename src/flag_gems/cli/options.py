"""Options, and kinds of value, that several subcommands have."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flag_gems.runtime.planning.ambient import POLICIES


def amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number that is not negative, not {text!r}")


def comma_separated(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def add_selection_arguments(parser: Any) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--exclude", metavar="OPS", help="leave these to PyTorch: names with commas, or a YAML file")
    which.add_argument("--include", metavar="OPS", help="enable only these")
    parser.add_argument("--policy", choices=POLICIES, help="default: GEMS_POLICY, or else fastest")


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="WORKLOAD.json", help="keep the calls that the script made")
    parser.add_argument("-j", "--jobs", type=positive(int), help="processes that compile; default: one for each core")


def is_workload(word: str) -> bool:
    return word.lower().endswith((".py", ".json")) or ("/" in word and Path(word).is_file())


def read_workload(words: Sequence[str], save_to: Path | None) -> list[Any]:
    """The calls in a workload's file, or those that a script makes when it is run with its arguments."""
    from flag_gems.tuner import recording, workload

    if save_to and save_to.suffix.lower() != ".json":  # any other file would later be run as a script, or is one
        raise ValueError(f"--save {save_to}: a workload's name must end in .json")
    source, *rest = words
    if not source.lower().endswith(".json"):
        return recording.record_script(source, rest, save_to)
    if save_to or not all(each.lower().endswith(".json") for each in rest):
        raise ValueError(f"{source} is a recorded workload, so only further workloads can follow it, and no --save")
    return [call for each in words for call in workload.load(Path(each))]
