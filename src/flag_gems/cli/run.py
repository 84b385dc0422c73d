"""Run a script with the library enabled, as `python script.py args` would run it."""

from __future__ import annotations

import argparse
import atexit
import multiprocessing
import os
import re
import shutil
from dataclasses import dataclass
from typing import Any

import flag_gems
from flag_gems.cli.options import add_selection_arguments, comma_separated
from flag_gems.integrations.imports import register_plugins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    parser.allow_abbrev = False  # or the script's own options could be ambiguous
    parser.set_defaults(shows_interruption=True)  # Ctrl-C gives the script's traceback
    add_selection_arguments(parser)
    parser.add_argument("--kernels", action="store_true", help="also apply_kernels to the models that the script loads")
    parser.add_argument("--stats", action="store_true", help="at exit, print to stderr where each op's calls ran")
    parser.add_argument("-m", action="store_true", dest="is_module", help="the script is a module's name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")


@dataclass
class Switch:
    """Turns the library on in this process, and in each one that unpickles it."""

    include: str | None
    exclude: str | None
    policy: str | None
    prints_stats: bool = False
    applies_kernels: bool = False

    def turn_on(self) -> None:
        from flag_gems.runtime.dispatch.switch import enable_for_script

        enable_for_script(_selector(self.include), _selector(self.exclude), self.policy)
        if self.applies_kernels:
            from flag_gems.integrations.loading import apply_to_loaded_models

            apply_to_loaded_models()
        register_plugins()
        if self.prints_stats:
            atexit.register(_print_stats)

    def run(self, command: list[str]) -> int:
        """Runs a script and its arguments, and returns its exit status."""
        from flag_gems.runtime.dispatch.script import run_script

        # The one thing that multiprocessing passes on to a spawned process, whatever its target.
        multiprocessing.current_process()._config["flag_gems"] = self  # type: ignore[attr-defined]
        return run_script(command[0], command[1:], restore=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.turn_on()


def check_script(script: str, subcommand: str) -> None:
    """Raises for a program in the place of the script. `subcommand` is the words before it."""
    name = os.path.basename(script)
    if name == "torchrun":
        raise ValueError(f"torchrun comes first: torchrun [its options] -m flag_gems {subcommand} script.py")
    if os.path.isdir(script):
        return
    if re.fullmatch(r"python[\d.]*", name):
        raise ValueError(f"leave out {script!r}: flag-gems {subcommand} script.py")
    if not os.path.exists(script):
        found = shutil.which(script)
        hint = f". If the command of that name is a Python script: flag-gems {subcommand} {found}" if found else ""
        raise FileNotFoundError(f"there is no script {script}{hint}")


def _selector(text: str | None) -> str | list[str] | None:
    return comma_separated(text) if text and "," in text else text


def _print_stats() -> None:
    from flag_gems.verification.report import announce

    counts = flag_gems.stats()
    if counts or multiprocessing.parent_process() is None:  # a data loader's worker has nothing to say
        announce(f"\n{counts}", "flag_gems.stats()")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise ValueError("run needs a script: flag-gems run script.py [args ...]")
    if not arguments.is_module:
        check_script(command[0], "run")
    switch = Switch(arguments.include, arguments.exclude, arguments.policy, arguments.stats, arguments.kernels)
    switch.turn_on()
    return switch.run(["-m", *command] if arguments.is_module else command)
