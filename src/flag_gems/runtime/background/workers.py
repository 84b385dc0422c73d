"""Runs each job in a forked process, once that has its share of the slots that all ranks on the machine compete for."""

from __future__ import annotations

import collections
import itertools
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from flag_gems.runtime.adapters import triton_cache
from flag_gems.runtime.concurrency.claims import Claims

# Lower numbers go first: what the parent will wait for, what it may wait for, what stock serves meanwhile, and what
# other lengths need.
URGENT, LIKELY, DEFERRED, SPECULATIVE = range(4)

_RETRY_SECONDS = 0.05


class Job(NamedTuple):
    run: Callable[[], object]
    slots: int = 1  # the cores that it keeps busy
    shared_as: str = ""  # ranks take turns at jobs of one name, and hold no slot while they wait


class Workers:
    def __init__(self, count: int) -> None:
        self.count = count
        self._waiting: list[collections.deque[Job]] = [collections.deque() for _ in range(SPECULATIVE + 1)]
        self._running: dict[int, int] = {}  # slots, by process id

    @property
    def is_idle(self) -> bool:
        return not self._running and not any(self._waiting)

    def add(self, priority: int, job: Job) -> None:
        self._waiting[priority].append(job)

    def advance(self) -> None:
        self._running = {pid: slots for pid, slots in self._running.items() if not os.waitpid(pid, os.WNOHANG)[0]}
        for waiting in self._waiting:
            while waiting and sum(self._running.values()) < self.count:
                job = waiting.popleft()
                self._running[os.fork() or self._work(job)] = job.slots

    def _work(self, job: Job) -> int:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            turn, slots = (Claims(Path(triton_cache.folder() or "", f"flag_gems.{each}")) for each in ("jobs", "slots"))
            if job.shared_as:
                turn.claim(job.shared_as, math.inf)
            names = [f"{socket.gethostname()} {slot}" for slot in range(self.count)]
            while len(list(itertools.islice(filter(slots.claim, names), job.slots))) < job.slots:
                slots.close()
                time.sleep(_RETRY_SECONDS)
            job.run()
        finally:
            os._exit(0)
