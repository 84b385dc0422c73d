"""Runs a user's script in this process, as the `python` command would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence


def run_script(path: str | os.PathLike[str], args: Sequence[str] = (), *, restore: bool = True) -> int:
    """Does `python path args`, and returns its exit status. With "-m" for `path`, the first of `args` is a module.

    As in Python, an uncaught exception is printed and gives 1. KeyboardInterrupt passes through. A script that cannot
    be read raises OSError, before anything has changed.

    Args:
        restore: put back `sys.argv`, `sys.path` and `__main__`. A process that ends with the script should not, since
            the script's threads and exit handlers are still to run.
    """
    path = os.fspath(path)
    if path == "-m" and not args:
        raise ValueError("-m needs the name of a module")
    source = None
    if path == "-m":
        folder = os.getcwd()
    elif os.path.exists(path) and pkgutil.get_importer(path):  # a folder or a zip file, with a __main__.py
        folder = os.path.abspath(path)
    else:
        with open(path, "rb") as file:
            source = file.read()
        folder = os.path.dirname(os.path.realpath(path))

    before = sys.argv, sys.path[:], sys.modules["__main__"]
    sys.argv = [path, *args[path == "-m" :]]
    is_safe = getattr(sys.flags, "safe_path", False)
    if not restore and not is_safe:
        del sys.path[0]  # what Python put there for the `flag-gems` command
    if not is_safe or (source is None and path != "-m"):
        sys.path.insert(0, folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        if source is not None:
            name = os.path.abspath(path)
            loader = importlib.machinery.SourceFileLoader("__main__", name)
            vars(main).update(__file__=name, __cached__=None, __loader__=loader)
            exec(compile(source, name, "exec", dont_inherit=True), vars(main))
        else:  # the function that the interpreter itself calls; `run_module` would run in a module that it then drops
            runpy._run_module_as_main(args[0] if path == "-m" else "__main__", path == "-m")  # type: ignore[attr-defined]
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return int(stop.code or 0)
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        theirs = error.__traceback__.tb_next if error.__traceback__ else None  # without this function's frame
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        return 1
    finally:
        if restore:
            sys.argv, sys.path[:], sys.modules["__main__"] = before
    return 0
