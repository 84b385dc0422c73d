"""Runs jobs in forked workers. Each job waits for its share of the slots that all ranks on the machine compete for.

A worker takes one job after another: in a sandbox, forking it and copying its pages costs more than a small kernel.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple

from flag_gems.runtime.adapters import triton_cache
from flag_gems.runtime.concurrency.claims import Claims

# Lower numbers go first: what the parent will wait for (the slow compilations, then the others), what it may wait
# for, what stock serves meanwhile, and what other lengths need.
SLOW, URGENT, LIKELY, DEFERRED, SPECULATIVE = range(5)

_RETRY_SECONDS = 0.05


class Job(NamedTuple):
    run: Callable[[], object]  # it is pickled
    slots: int = 1  # the cores that it keeps busy
    shared_as: str = ""  # ranks take turns at jobs of one name, and hold no slot while they wait


class Workers:
    def __init__(self, count: int) -> None:
        self.count = count
        self._waiting: list[collections.deque[Job]] = [collections.deque() for _ in range(SPECULATIVE + 1)]
        self._busy: dict[Connection, int] = {}  # slots, by a worker's pipe
        self._free: list[Connection] = []

    @property
    def is_idle(self) -> bool:
        return not self._busy and not any(self._waiting)

    def add(self, priority: int, job: Job) -> None:
        self._waiting[priority].append(job)

    def advance(self, patience: float = 0) -> None:
        """Waits so long for a job to end if none can start. It forks at most once, as more urgent jobs may follow."""
        for pipe in wait(list(self._busy), 0 if self._can_start() else patience):
            assert isinstance(pipe, Connection)
            del self._busy[pipe]
            with contextlib.suppress(EOFError, OSError):  # the compiler took its process with it
                pipe.recv()
                self._free.append(pipe)
        has_forked = False
        while self._can_start() and not has_forked:
            has_forked = not self._free
            pipe, job = self._fork() if has_forked else self._free.pop(), next(filter(None, self._waiting)).popleft()
            with contextlib.suppress(OSError):
                pipe.send(job)
                self._busy[pipe] = job.slots

    def _can_start(self) -> bool:
        return any(self._waiting) and sum(self._busy.values()) < self.count

    def _fork(self) -> Connection:
        ours, theirs = Pipe()
        if os.fork():
            theirs.close()
            return ours
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for each in (ours, *self._busy):  # so that the server's end reads as the end of the pipe
                each.close()
            while True:
                job = theirs.recv()
                with contextlib.suppress(Exception):  # the parent will meet the error too, and report it
                    self._work(job)
                theirs.send(None)
        finally:
            os._exit(0)

    def _work(self, job: Job) -> None:
        turn, slots = (Claims(Path(triton_cache.folder() or "", f"flag_gems.{each}")) for each in ("jobs", "slots"))
        with contextlib.closing(turn), contextlib.closing(slots):
            if job.shared_as:
                turn.claim(job.shared_as, math.inf)
            names = [f"{socket.gethostname()} {slot}" for slot in range(self.count)]
            while len(list(itertools.islice(filter(slots.claim, names), job.slots))) < job.slots:
                slots.close()
                time.sleep(_RETRY_SECONDS)
            job.run()
