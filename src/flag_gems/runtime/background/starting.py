"""Starts the compile server's process: as a fork where that is safe and cheap, and else as a new interpreter.

A fork is ready at once. A new interpreter first spends seconds on importing PyTorch, which is most of a first step.
"""

from __future__ import annotations

import gc
import importlib
import os
import resource
import signal
import sys
import threading
import warnings
from pathlib import Path

import torch

_SERVER = "flag_gems.runtime.background.server"
# With `-c`, Python puts the working directory first on its path, where a user's file could hide a module.
_SERVE = f"import sys; sys.path[:] = filter(None, sys.path); import {_SERVER} as s; s.main(*map(int, sys.argv[1:]))"
_MOST_KIB_TO_FORK = 4 * 2**20


def may_fork() -> bool:
    """Another thread could hold a lock, a process group's RDMA may not survive a fork, and a fork retains memory."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_small = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < _MOST_KIB_TO_FORK
    return threading.active_count() == 1 and is_small and not is_distributed


def fork(inbox: int, *arguments: int) -> int:
    """The server's process id. `arguments` are those of its `main`."""
    server, kept = importlib.import_module(_SERVER), os.dup(inbox)  # a child closes its parent's outbox
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads of C libraries, which it never calls
            if pid := os.fork():
                return pid
        try:
            gc.freeze()  # nothing of the parent's is ever finalised here
            os.setsid()
            os.dup2(kept, 0)
            signal.set_wakeup_fd(-1)
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)) or number in (signal.SIGCHLD, signal.SIGTERM):
                    signal.signal(number, signal.SIG_DFL)
            with torch.inference_mode(False), torch.enable_grad():
                server.main(*arguments)
        finally:
            os._exit(0)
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
