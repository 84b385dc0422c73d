"""Starts the compile server's process: as a fork where that is cheap, and else as a new interpreter.

A fork is ready at once. A new interpreter first spends seconds on importing PyTorch, which is most of a first step.
"""

from __future__ import annotations

import ctypes
import importlib
import mmap
import os
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

_SERVER = "flag_gems.runtime.background.server"
# With `-c`, Python puts the working directory first on its path, where a user's file could hide a module.
_SERVE = f"import sys; sys.path[:] = filter(None, sys.path); import {_SERVER} as s; s.main(*map(int, sys.argv[1:]))"
_MOST_GIB_TO_FORK = 8
_SET_PARENT_DEATH_SIGNAL = 1


def private_gib() -> float:
    """The memory whose page tables a fork copies, and which it keeps from being freed."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE / 2**30


def may_fork() -> bool:
    return private_gib() < _MOST_GIB_TO_FORK


def in_fork(main: Callable[[], object]) -> int:
    """The id of a process that runs `main` and ends, without the parent's signal handlers or its terminal.

    If another thread held a lock that `main` needs, that process hangs. Nothing waits for it without a deadline.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about that
        if pid := os.fork():
            return pid
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)) or number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        main()
    finally:
        os._exit(0)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def fork(inbox: int, *arguments: int) -> int:
    """The server's process id. `arguments` are those of its `main`."""
    server, kept = importlib.import_module(_SERVER), os.dup(inbox)  # a child closes its parent's outbox

    def main() -> None:
        os.dup2(kept, 0)
        server.main(*arguments)

    try:
        return in_fork(main)
    finally:
        os.close(kept)


def spawn(inbox: int, *arguments: int, vendor: str, cache: Path) -> int:
    """As `fork`. The server is given no device, so that nothing in it can take memory there."""
    environment = dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", GEMS_VENDOR=vendor)
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TRITON_CACHE_DIR": str(cache)}
    silenced = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_WRONLY, 0) for descriptor in (1, 2)]
    return os.posix_spawn(
        sys.executable,
        [sys.executable, "-c", _SERVE, *map(str, arguments)],
        environment,
        file_actions=[(os.POSIX_SPAWN_DUP2, inbox, 0), *silenced],
        setsid=True,  # so Ctrl-C does not reach it, and it can end all that it has started
        setsigdef=(signal.SIGCHLD, signal.SIGTERM),
    )
