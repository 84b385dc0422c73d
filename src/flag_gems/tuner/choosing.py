"""From the names on the command line to benchmark cases, and the calls that those make."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any

import torch

import flag_gems
from flag_gems.benchmark.case import kinds_by_suite, select_cases
from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.names import keys_by_name
from flag_gems.testing import suite as conformance
from flag_gems.testing.workers import try_all
from flag_gems.tuner.compiling import digest
from flag_gems.tuner.recording import recording
from flag_gems.tuner.session import Session
from flag_gems.tuner.subjects import Subject, from_calls
from flag_gems.tuner.workload import RecordedCall
from flag_gems.version import __version__

_MOST_TEST_CALLS = 2


def keys_for(name: str) -> list[str]:
    """Of an aten op or a fused one. Empty if it is neither."""
    own = [key for key, each in DECLARED.items() if is_own(key) and each.name == name]
    return keys_by_name().get(name, []) + own


def unknown(name: str, others: Sequence[str] = ()) -> ValueError:
    nearest = difflib.get_close_matches(name, [*keys_by_name(), *others], n=1, cutoff=0)[0]
    return ValueError(f"nothing is called {name!r}. The nearest match is {nearest!r}")


def only(calls: Sequence[RecordedCall], names: Sequence[str]) -> list[RecordedCall]:
    for name in names:
        if not keys_for(name):
            raise unknown(name)
    keys = {key for name in names for key in keys_for(name)}
    chosen = [call for call in calls if not names or call.key in keys]
    if not chosen:
        raise ValueError(f"the workload has no call of {' or '.join(names) or 'an op of ours'}")
    return chosen


def by_name(names: Sequence[str], session: Session) -> list[Subject]:
    """A name is a suite's, an op's, or the start of a kind's."""
    suites = kinds_by_suite()
    kinds = [kind for each in suites.values() for kind in each]
    ops = [name for name in names if name not in suites and keys_for(name)]
    groups = [name for name in names if name not in ops]
    for name in groups:
        if name not in suites and not any(kind.startswith(name) for kind in kinds):
            raise unknown(name, [*suites, *kinds])
    if flag_gems.device == "cpu":
        if groups:
            raise ValueError(f"the cases of {groups[0]!r} are too large for the interpreter. Give an op or a script")
        return _test_cases(ops, session)

    def cases(names: Sequence[str]) -> list[Subject]:
        found = select_cases(names, flag_gems.device)
        return [Subject(f"{kind.name}: {case.label}", case, [], kind.suite) for kind, case in found]

    named = cases(groups) if groups else []
    subjects = cases([]) if ops else named
    _record(subjects, session)
    chosen = {(each.suite, each.label) for each in named}
    for name in ops:
        reached = {(each.suite, each.label) for each in subjects if set(each.keys) & set(keys_for(name))}
        if not reached:
            raise ValueError(f"no benchmark case calls {name}. Tune it at your own shapes: flag-gems tune SCRIPT.py")
        chosen |= reached
    return [each for each in subjects if (each.suite, each.label) in chosen and each.calls]


def _record(subjects: Sequence[Subject], session: Session) -> None:
    def key(subject: Subject) -> str:
        return digest((__version__, subject.suite, subject.label))

    def job(subject: Subject) -> list[RecordedCall]:
        with recording(reads_data=False):  # or a fused op that makes an input would choose the replay
            inputs = subject.case.make()
        with recording(reads_data=False) as recorder, flag_gems.use_gems(policy="triton"):
            subject.case.run(*inputs)
        return recorder.calls

    def done(subject: Subject, calls: Any) -> None:
        if isinstance(calls, Exception):
            return session.fail(subject.label, calls)
        session.keep("calls", key(subject), subject.label, {"calls": [each._asdict() for each in calls]})

    session.in_turn("recording", [each for each in subjects if not session.recall("calls", key(each))], job, done)
    for subject in subjects:
        calls = (session.recall("calls", key(subject)) or {}).get("calls", [])
        subject.calls = [RecordedCall(**each) for each in calls if each["key"] in DECLARED]


def _test_cases(names: Sequence[str], session: Session) -> list[Subject]:
    """The largest calls among the ops' test cases, which is as much as the interpreter can time."""
    calls: list[RecordedCall] = []

    def job(op: Any) -> list[RecordedCall]:
        dtype = torch.float32 if torch.float32 in op.dtypes else op.dtypes[0]
        found = [each for each in conformance.own_calls(op, "cpu", dtype) if not each.declined and not each.faults]
        found.sort(key=lambda each: -sum(tensor.numel() for tensor in each.tensors))
        with recording() as recorder, flag_gems.use_gems(policy="triton"):
            for call in found[:_MOST_TEST_CALLS]:
                call()
        return recorder.calls

    wanted = dict.fromkeys(DECLARED[key].name for name in names for key in keys_for(name))
    ops = [conformance.all_ops()[name] for name in wanted]
    outcomes = try_all(lambda index: job(ops[index]), len(ops), workers=1)
    for index, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            session.fail(ops[index].name, outcome)
        else:
            calls += outcome
    if not calls:
        raise ValueError(f"no small case calls {' or '.join(names)}. Tune at your own shapes: flag-gems tune SCRIPT.py")
    return from_calls(calls)
