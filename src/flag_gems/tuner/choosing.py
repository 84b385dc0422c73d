"""From the names on the command line to benchmark cases, and the calls that those make."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import flag_gems
from flag_gems.benchmark.case import kinds_by_suite, select_cases
from flag_gems.harness.workers import try_all
from flag_gems.runtime.declare import DECLARED, is_own, schema_for
from flag_gems.runtime.dispatch.names import keys_by_name
from flag_gems.tuner.compiling import digest
from flag_gems.tuner.recording import recording
from flag_gems.tuner.session import Session
from flag_gems.tuner.subjects import Subject, from_calls
from flag_gems.tuner.workload import RecordedCall
from flag_gems.version import __version__

_MATRICES = ((8192, 4096), (1024, 2048))  # beyond a GPU's cache, and within it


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

    def cases(names: Sequence[str]) -> dict[tuple[str, str], Subject]:
        found = [(f"{kind.name}: {case.label}", case, kind) for kind, case in select_cases(names, flag_gems.device)]
        return {(kind.suite, label): Subject(label, case, [], kind.suite) for label, case, kind in found}

    named = cases(groups) if groups else {}
    wanted = {key for name in ops for key in keys_for(name)}
    # Only recording tells which ops a case calls. One with a stand-in for stock is about a fused op.
    others = [each for at, each in (cases([]) if ops else {}).items() if at not in named]
    others = [each for each in others if each.case.stock is None or any(map(is_own, wanted))]
    _record(list(named.values()), session, session.fail)
    _record(others, session, lambda label, error: None)
    subjects = [each for each in named.values() if each.calls] + [each for each in others if wanted & set(each.keys)]
    reached = {key for each in subjects for key in each.keys}
    return subjects + _test_cases([name for name in ops if not reached & set(keys_for(name))], session)


def _record(subjects: Sequence[Subject], session: Session, fail: Callable[[str, object], None]) -> None:
    def key(subject: Subject) -> str:
        return digest((__version__, subject.suite, subject.label))

    def job(subject: Subject) -> dict[str, Any]:
        with recording(reads_data=False):  # or a fused op that makes an input would choose the replay
            inputs = subject.case.make()
        flag_gems.reset_stats()
        with recording(reads_data=False) as recorder, flag_gems.use_gems(policy="triton"):
            subject.case.run(*inputs)
        composed = [key for key in flag_gems.stats() if DECLARED[key].composed and not is_own(key)]
        return {"calls": [each._asdict() for each in recorder.calls], "composed": composed}

    def done(subject: Subject, found: Any) -> None:
        if isinstance(found, Exception):
            return fail(subject.label, found)
        session.keep("calls", key(subject), subject.label, found)

    session.in_turn("recording", [each for each in subjects if not session.recall("calls", key(each))], job, done)
    for subject in subjects:
        found = session.recall("calls", key(subject)) or {}
        subject.calls = [RecordedCall(**each) for each in found.get("calls", []) if each["key"] in DECLARED]
        subject.composed = [each for each in found.get("composed", []) if each in DECLARED]


def _test_cases(names: Sequence[str], session: Session) -> list[Subject]:
    """For ops without a benchmark, and for the interpreter: their test cases, made as large as the device can time."""
    subjects = []
    for name in names:
        calls = try_all(functools.partial(_test_calls, keys_for(name)), 1)[0]
        if isinstance(calls, Exception):
            session.fail(name, calls)
            continue
        if flag_gems.device == "cpu":
            calls = calls[-2:]
        else:
            shapes = [(call, shape) for call in calls for shape in _MATRICES]
            calls = list({(call.key, shape): big for call, shape in shapes if (big := enlarged(call, shape))}.values())
        if not calls:
            raise ValueError(f"there is no case to tune {name} on. Give your own shapes: flag-gems tune SCRIPT.py")
        subjects += from_calls(calls)
    return subjects


def _test_calls(keys: Sequence[str], _: int) -> list[RecordedCall]:
    """The largest last."""
    from flag_gems.testing import suite

    op = suite.all_ops()[DECLARED[keys[0]].name]
    dtype = next(each for each in (torch.bfloat16, torch.float32, op.dtypes[-1]) if each in op.dtypes)
    with recording(reads_data=False):
        found = [each for each in suite.own_calls(op, flag_gems.device, dtype) if not each.declined and not each.faults]
    found.sort(key=lambda each: sum(tensor.numel() for tensor in each.tensors))
    with recording() as recorder, flag_gems.use_gems(policy="triton"):
        for call in (each for each in found if each.key in keys):
            with contextlib.suppress(Exception):  # some cases are invalid on purpose
                call()
    return recorder.calls


def enlarged(call: RecordedCall, shape: tuple[int, int]) -> RecordedCall | None:
    """The call on matrices, if its tensors all have one shape, and none can be an index."""
    tensors = [each for each in call.arguments if isinstance(each, dict) and "shape" in each]
    is_pointwise = torch.Tag.pointwise in schema_for(call.key).overload.tags
    if not tensors or any(each["shape"] != tensors[0]["shape"] or each.get("host") for each in tensors):
        return None
    if not is_pointwise and not all("float" in each["dtype"] for each in tensors):
        return None
    layout = {"shape": list(shape), "strides": [shape[1], 1], "range": [0.125, 1], "normal": [0.5, 0.25]}

    def matrix(tensor: dict[str, Any]) -> dict[str, Any]:
        return {"dtype": tensor["dtype"], **layout} | ({} if "float" in tensor["dtype"] else {"range": [1, 9]})

    return call._replace(arguments=[matrix(each) if each in tensors else each for each in call.arguments])
