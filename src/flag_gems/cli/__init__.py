"""The `flag-gems` command. Each module here that has `add_arguments` and `run` is one of its subcommands."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

from flag_gems.version import __version__


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """argparse alone refuses a script's arguments after an option, as in `tune train.py -j 2 -- --steps 2`."""
    arguments, rest = parser.parse_known_args(words)
    scripts = words[words.index("--") + 1 :] if "--" in words and hasattr(arguments, "what") else []
    if rest in (scripts, ["--", *scripts]) and scripts:
        arguments.what += scripts
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flag-gems", description="Triton kernels that replace PyTorch's operators.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for each in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{each.name}")
        if hasattr(module, "add_arguments"):
            command = commands.add_parser(each.name.replace("_", "-"), help=module.__doc__, description=module.__doc__)
            command.set_defaults(run=module.run, runs_as_user_would=each.name == "run")
            module.add_arguments(command)
    arguments = _parse(parser, list(sys.argv[1:] if argv is None else argv))
    if not arguments.runs_as_user_would:  # what checks, times or tunes our kernels has to wait for them
        os.environ["GEMS_COMPILE_WORKERS"] = "0"
    output = sys.stdout  # a user's script may replace or close it
    try:
        status = arguments.run(arguments)
        if output and not output.closed:
            output.flush()
        return status
    except BrokenPipeError:  # the reader has had enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())  # for Python's own flush at exit
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        if getattr(arguments, "shows_interruption", False):
            raise
        return 128 + signal.SIGINT
    except (ValueError, OSError) as error:
        print(f"flag-gems: {error}", file=sys.stderr)
        return 2
