"""The `flag-gems` command. Each module here that has `add_arguments` and `run` is one of its subcommands."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from flag_gems.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flag-gems", description="Triton kernels that replace PyTorch's operators.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for each in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{each.name}")
        if hasattr(module, "add_arguments"):
            command = commands.add_parser(each.name.replace("_", "-"), help=module.__doc__, description=module.__doc__)
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"flag-gems: {error}", file=sys.stderr)
        return 2
