"""Runs tasks in child processes, and prints and saves each result as it comes."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.benchmark import timing
from flag_gems.benchmark.outputs import Outputs
from flag_gems.benchmark.results import Result, Run
from flag_gems.benchmark.table import Table
from flag_gems.harness.progress import progress
from flag_gems.runtime.backend import get_backend_state

_SETTINGS = ("ARCH", "GEMS_LAUNCHER", "GEMS_POLICY", "USE_FLAGTUNE")


class Step(NamedTuple):
    """Moves the progress bar on, between the results of a long task."""

    title: str


class Task(NamedTuple):
    subjects: Sequence[Result]  # if the task raises or crashes, those still missing are recorded as failed
    measure: Callable[[], Iterable[Result | Step]]
    steps: int = 0  # how many `Step`s it gives


def describe_environment() -> dict[str, str]:
    """This initialises the device, so only a child calls it."""
    properties = timing.accelerator.get_device_properties(timing.accelerator.current_device())
    found = {
        "device": properties.name,
        "device_memory": f"{properties.total_memory / 2**30:.0f} GiB",
        "vendor": flag_gems.vendor_name,
        "arch": get_backend_state().arch,
        "cpu": f"{_processor()}, {len(os.sched_getaffinity(0))} cores",
        "system": platform.platform(),
        "python": platform.python_version(),
        "flag_gems": flag_gems.__version__,
        "torch": torch.__version__,
        "triton": importlib.import_module("triton").__version__,
        "toolkit": torch.version.cuda or torch.version.hip,
        "cudnn": torch.backends.cudnn.version(),
        "settings": " ".join(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ),
    }
    for package in ("transformers", "liger_kernel"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return {name: str(value) for name, value in found.items() if value}


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name") and (name := line.partition(":")[2].strip()) != "unknown":
                return name
    return platform.machine()


class Session:
    """This process never touches the device, so it can go on forking, and it outlives any fault."""

    def __init__(self, table: Table, outputs: Outputs, command: str) -> None:
        self.run = Run()
        self._table, self._outputs = table, outputs
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self._occasion = {"date": now, "command": command}

    def add(self, *results: Result) -> None:
        self.run.results += results
        self._outputs.update(self.run)
        for each in results:
            self._table.show(each)

    def perform(self, description: str, tasks: Sequence[Task], devices: int = 1) -> None:
        """In order, in one child for each device. After a failure a new child goes on with the next task."""
        children: dict[Any, _Child] = {}

        def start(waiting: deque[Task], device: int) -> None:
            if waiting:
                child = _Child(waiting, device, not self.run.environment)
                children[child.pipe] = child

        with progress(sum(len(each.subjects) + each.steps for each in tasks), description) as advance:
            try:
                for device in range(devices):
                    start(deque(tasks[device::devices]), device)
                while children:
                    for pipe in wait(list(children)):
                        child = children[pipe]
                        arrived = child.receive()
                        if child.environment:
                            self.run.environment = child.environment | self._occasion
                        if results := [each for each in arrived if isinstance(each, Result)]:
                            self.add(*results)
                        for each in arrived:
                            advance(each.title)
                        if child.has_ended:
                            children.pop(pipe).stop()
                            start(child.waiting, child.device)
            finally:
                for child in children.values():
                    child.stop()


class _Child:
    def __init__(self, waiting: deque[Task], device: int, describes: bool) -> None:
        self.waiting, self.device = waiting, device
        self.environment: dict[str, str] = {}
        self.has_ended = False
        self._given: set[tuple[str, ...]] = set()
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=self._serve, args=(theirs, describes))
        sys.stdout.flush()
        self._process.start()
        theirs.close()

    def _serve(self, pipe: Connection, describes: bool) -> None:
        """Sends the environment, results and steps, None at the end of each task, and a failure as text."""
        self.pipe.close()  # so that this process ends at its next result if the parent is killed
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            if self.device:
                timing.accelerator.set_device(self.device)
            for task in self.waiting:
                for result in task.measure():
                    if describes:  # not sooner: a task may fork, or time its own start
                        pipe.send(describe_environment())
                        describes = False
                    pipe.send(result)
                pipe.send(None)
        except BrokenPipeError:
            pass
        except Exception as error:
            traceback.print_exc(limit=-6)
            pipe.send(f"{type(error).__name__}: {error}")

    def receive(self) -> list[Result | Step]:
        """All that has arrived."""
        results: list[Result | Step] = []
        while not self.has_ended and self.pipe.poll():
            try:
                message = self.pipe.recv()
            except (EOFError, OSError):
                self._process.join(5)
                message = f"the process died (exit status {self._process.exitcode})"
            if isinstance(message, dict):
                self.environment = message
            elif isinstance(message, Step):
                results.append(message)
            elif isinstance(message, Result):
                self._given.add(message.key)
                results.append(message)
            else:
                subjects = self.waiting.popleft().subjects
                if message:
                    owed = [each for each in subjects if each.key not in self._given] or subjects[-1:]
                    results.append(replace(owed[0], error=message[:600]))
                    results += [replace(each, error="not run, after that failure") for each in owed[1:]]
                self.has_ended = bool(message) or not self.waiting
        return results

    def stop(self) -> None:
        self._process.join(10 if self.has_ended else 0)  # it may have temporary files and workers to clear away
        self._process.kill()
        self._process.join()
        self.pipe.close()
