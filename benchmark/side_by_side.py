"""Compiles several models at once, each in its own process, and then times them one after another."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from flag_gems.benchmark import models, timing
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.benchmark.workloads import WORKLOADS
from flag_gems.runtime.adapters.torch_private import compiling_backward_early


class _BackwardBegan(Exception):
    pass


def _stop(saved: Any) -> NoReturn:
    raise _BackwardBegan


def _compile(name: str) -> None:
    """The step keeps no activations and ends at its backward pass, so that all models fit at once."""
    change, setting = models.VARIANTS["compile"]
    step = WORKLOADS[name].prepare(change(WORKLOADS[name].model.build()))
    forgets = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _stop)
    with setting(), forgets, contextlib.suppress(_BackwardBegan):
        step()


def _serve(name: str, task: Task, pipe: Connection) -> None:
    with compiling_backward_early():
        try:
            _compile(name)
        except Exception:  # such as a full device. The timed run compiles what is missing
            traceback.print_exc(limit=-2)
        gc.collect()
        timing.accelerator.empty_cache()
        pipe.send(None)
        pipe.recv()
        for result in task.measure():
            pipe.send(result)


def _measure(tasks: Mapping[str, Task]) -> Iterator[Result]:
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    for name, task in tasks.items():
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(name, task, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        for pipe in pipes:
            with contextlib.suppress(EOFError):
                pipe.recv()
        for pipe, process, task in zip(pipes, processes, tasks.values()):
            with contextlib.suppress(OSError):
                pipe.send(None)
            for subject in task.subjects:
                try:
                    yield pipe.recv()
                except (EOFError, OSError):
                    yield replace(subject, error="its process failed: see the traceback above")
            process.kill()  # it holds the device's memory
            process.join()
    finally:
        for process in processes:
            process.kill()


def task(workloads: Mapping[str, models.Options]) -> Task:
    tasks = {name: models.task(name, options) for name, options in workloads.items()}
    return Task([each for one in tasks.values() for each in one.subjects], functools.partial(_measure, tasks))
