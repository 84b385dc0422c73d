"""Runs jobs in forked processes. That compiles their kernels on all cores, and survives those that crash or hang."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from flag_gems.runtime import torch_device_fn
from flag_gems.runtime.concurrency.cores import cores

MOST_WORKERS = 16
_SET_PARENT_DEATH_SIGNAL = 1

OnOutcome = Callable[[int, Any], object]


class Failed(RuntimeError):
    """The outcome of a job that raised."""

    step: str | None = None  # the last that the job announced with `begin_step`


class TimedOut(Failed):
    """The outcome of a job whose process had to be killed."""


class Died(Failed):
    """The outcome of a job that took its process with it."""


class _Step(NamedTuple):
    name: str | None
    extra_seconds: float


_to_parent: Connection | None = None  # in a worker


def begin_step(name: str | None, extra_seconds: float = 0) -> None:
    """For a job to call. Its time limit starts anew, and a failure from now on carries `name`."""
    if _to_parent:
        _to_parent.send((_Step(name, extra_seconds), True))


def is_out_of_memory(failure: BaseException | str) -> bool:
    """On the device or on the host. It goes by the text, which is all that is left of a worker's error."""
    signs = ("out of memory", "can't allocate", "MemoryError")
    return isinstance(failure, MemoryError) or any(sign in str(failure) for sign in signs)


def try_all(
    job: Callable[[int], Any],
    count: int,
    seconds_each: float = 60,
    *,
    workers: int | None = None,
    on_outcome: OnOutcome | None = None,
    in_order: bool = False,
    retries: bool = True,
) -> dict[int, Any]:
    """Maps each index to what `job` returned, or to a `Failed`. The caller must not have used the device yet.

    `on_outcome(index, outcome)` is called in this process, once for each index, as soon as its outcome is final.
    If `retries`, a job that runs out of memory beside others runs again alone. Jobs start shuffled, unless `in_order`.
    """
    workers = workers or min(cores(), MOST_WORKERS)
    outcomes: dict[int, Any] = {}
    crowded_out: list[int] = []

    def finish(index: int, outcome: Any) -> None:
        outcomes[index] = outcome
        if on_outcome:
            on_outcome(index, outcome)

    def finish_or_defer(index: int, outcome: Any) -> None:
        if retries and workers > 1 and isinstance(outcome, Exception) and is_out_of_memory(outcome):
            crowded_out.append(index)
        else:
            finish(index, outcome)

    waiting = list(reversed(range(count)))
    if not in_order:
        random.Random(0).shuffle(waiting)  # neighbours share kernels, which would be compiled several times at once
    _try(job, waiting, workers, seconds_each, finish_or_defer)
    _try(job, crowded_out, 1, seconds_each, finish)
    return outcomes


def _try(job: Callable[[int], Any], waiting: list[int], workers: int, seconds_each: float, finish: OnOutcome) -> None:
    running: dict[Any, _Worker] = {}  # by pipe
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                worker = _Worker(job)
                running[worker.pipe] = worker
                worker.assign(waiting.pop())
            ready = wait(list(running), timeout=min(1, seconds_each))
            for pipe, worker in list(running.items()):
                if pipe not in ready and time.monotonic() - worker.began < seconds_each:
                    continue
                index = worker.index
                outcome, is_usable = worker.receive() if pipe in ready else (TimedOut("timed out"), False)
                if isinstance(outcome, _Step):
                    worker.step, worker.began = outcome.name, time.monotonic() + outcome.extra_seconds
                    continue
                if isinstance(outcome, Failed):
                    outcome.step = worker.step
                if is_usable and waiting:
                    worker.assign(waiting.pop())
                else:
                    running.pop(pipe).stop()
                finish(index, outcome)
    finally:
        for worker in running.values():
            worker.stop()


class _Worker:
    def __init__(self, job: Callable[[int], Any]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs, self.pipe), daemon=True)
        self._process.start()
        theirs.close()
        self.index, self.began = 0, 0.0
        self.step: str | None = None

    def assign(self, index: int) -> None:
        self.index, self.began, self.step = index, time.monotonic(), None
        with contextlib.suppress(OSError):  # it has died, which `receive` reports
            self.pipe.send(index)

    def receive(self) -> tuple[Any, bool]:
        """The outcome, and whether the process can take another job."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
            status = self._process.exitcode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Died(f"the process died ({how})"), False

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(job: Callable[[int], Any], pipe: Connection, parents_end: Connection) -> None:
    global _to_parent
    _to_parent = pipe
    parents_end.close()  # so that the end of the parent reads as the end of the pipe
    with contextlib.suppress(AttributeError):  # a hanging job reads no pipe; on Linux, it dies with the parent anyway
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and stops its workers
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            index = pipe.recv()
            try:
                outcome = job(index)
                _settle()
                pipe.send((outcome, True))
            except Exception as error:  # the device may be in a bad state, so this process takes no other job
                pipe.send((Failed(f"{type(error).__name__}: {error}"), False))
                return


def _settle() -> None:
    """Waits for the device, so that a fault is charged to the job that caused it, and gives back its memory."""
    sys.stdout.flush()  # a worker is killed when it is done
    if hasattr(torch_device_fn, "empty_cache") and getattr(torch_device_fn, "is_initialized", lambda: True)():
        torch_device_fn.synchronize()
        torch_device_fn.empty_cache()


@contextlib.contextmanager
def joining_leftovers() -> Iterator[None]:
    """Around a user's script: waits for the threads and processes that outlive it, as Python does before it exits.

    A plain `join` could hang, since an idle thread pool or a manager ends only when these hooks tell it to.
    """
    before = {*threading.enumerate(), *multiprocessing.active_children()}
    yield
    if any(not each.daemon and each not in before for each in threading.enumerate()):
        threading._shutdown()  # type: ignore[attr-defined]
    if any(not each.daemon and each not in before for each in multiprocessing.active_children()):
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]


def in_child(job: Callable[[], bool]) -> bool:
    """Run `job` in a forked process, which leaves this one free to fork again. Whether it ended and returned True."""
    process = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(0 if job() else 1))
    sys.stdout.flush()
    process.start()
    process.join()
    return process.exitcode == 0
