"""Runs the installed conformance suite in worker processes, so that a kernel may crash or hang."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from flag_gems.harness import workers
from flag_gems.harness.progress import progress
from flag_gems.runtime import device
from flag_gems.runtime.declare import DECLARED
from flag_gems.runtime.dispatch import switch
from flag_gems.runtime.dispatch.names import keys_by_name
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.planning.dtypes import dtype_name
from flag_gems.testing import opinfo, suite
from flag_gems.verification.shadow import first_line

OnFailure = Callable[[str, dict[str, str]], object]

_SECONDS_TO_LOAD = 300  # for PyTorch's samples, and the device's context


class Job(NamedTuple):
    op: suite.Op
    dtype: torch.dtype | None  # None: the calls that stock rejects

    def __str__(self) -> str:
        return f"{self.op.name} ({'invalid calls' if self.dtype is None else dtype_name(self.dtype)})"


@dataclass
class Results:
    calls: int = 0  # that ran in Triton, and agreed
    ran: set[str] = field(default_factory=set)  # the ops of those
    wrong: dict[str, str] = field(default_factory=dict)  # by op, its first failure
    unchecked: set[str] = field(default_factory=set)  # ops whose check failed outside our kernels


def choose_ops(names: Sequence[str]) -> list[suite.Op]:
    """By an op's name, a family or a selector; all of them for no name."""
    ops = suite.all_ops()
    known: dict[str, list[str]] = {
        name: [DECLARED[key].name for key in keys if DECLARED[key].name in ops] for name, keys in keys_by_name().items()
    }
    for family in {op.family for op in ops.values()}:
        known[family] = [name for name, op in ops.items() if op.family == family]
    known["products"] = known["matmul"]
    known.update({name: [name] for name in ops})
    for name in names:
        if not known.get(name):
            if name.endswith(".py"):
                raise ValueError(f"{name!r} is not an op. To verify a script: flag-gems verify -- {name}")
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ValueError(f"no op or family is called {name!r}. The nearest match is {nearest!r}")
    return [ops[each] for each in dict.fromkeys(each for name in names or ops for each in known[name])]


def plan_jobs(ops: Sequence[suite.Op], dtypes: Sequence[str], quick: bool) -> list[Job]:
    supported = {
        torch.float64: device.support_fp64,
        torch.bfloat16: device.support_bf16,
        torch.int64: device.support_int64,
    }
    known = {dtype_name(each) for op in suite.all_ops().values() for each in op.dtypes}
    if unknown := [name for name in dtypes if name not in known]:
        raise ValueError(f"no op has the dtype {unknown[0]!r}. Choose from: {', '.join(sorted(known))}")
    jobs = []
    for op in ops:
        chosen = [each for each in op.dtypes if dtype_name(each) in dtypes]
        if not dtypes:
            chosen = op.quick_dtypes if quick else op.dtypes
        jobs += [Job(op, each) for each in chosen if supported.get(each, True)] + ([] if dtypes else [Job(op, None)])
    if not jobs:
        raise ValueError(f"none of these ops has a kernel for {' or '.join(dtypes)} on this device")
    return jobs


def run_jobs(jobs: Sequence[Job], quick: bool, processes: int | None, seconds: float, on_failure: OnFailure) -> Results:
    """`seconds` is the limit for one call. `on_failure` gets the text for each failure, and the wrong ops so far."""
    results = Results()
    get_overrides()  # built once, before the workers are forked
    if device.name == "cpu":
        opinfo.all_opinfos()  # elsewhere, importing them would start the device before the fork

    def note(index: int, outcome: suite.Report | workers.Failed) -> None:
        job, failures = jobs[index], []
        if isinstance(outcome, suite.Report):
            failures = outcome.failures
            results.calls += outcome.ran.total()
            results.ran.update([job.op.name] if outcome.ran else [])
        elif outcome.step is None or workers.is_out_of_memory(outcome):
            results.unchecked.add(job.op.name)
            on_failure(f"NOT CHECKED {job}: {first_line(outcome)}", results.wrong)
        elif isinstance(outcome, workers.TimedOut):
            failures = [f"{outcome.step}: it hung for {seconds:g} s"]
        else:
            failures = [f"{outcome.step}: {first_line(outcome)}"]
        if failures:
            results.wrong.setdefault(job.op.name, failures[0])
            more = f" (and {len(failures) - 1} more calls)" if len(failures) > 1 else ""
            on_failure(f"FAILED {job}{more}\n  {failures[0]}", results.wrong)
        advance(job.op.name)

    with switch.disable(), progress(len(jobs), "verifying") as advance:
        workers.try_all(lambda i: _run(jobs[i], quick), len(jobs), seconds, workers=processes, on_outcome=note)
    return results


@functools.cache
def _prepare_worker() -> None:
    torch.set_num_threads(1)
    opinfo.all_opinfos()


def _run(job: Job, quick: bool) -> suite.Report:
    workers.begin_step(None, _SECONDS_TO_LOAD)  # until the first call, only stock runs
    _prepare_worker()
    try:
        if job.dtype is None:
            report = suite.check_errors(job.op, device.name)
        else:
            report = suite.check_op(job.op, device.name, job.dtype, quick, None if device.support_fp64 else "cpu")
    except AssertionError as failure:  # our kernel raised, and this process may be unusable
        raise failure.__cause__ or failure from None
    if any(map(workers.is_out_of_memory, report.failures)):
        raise MemoryError("out of memory")
    return report
