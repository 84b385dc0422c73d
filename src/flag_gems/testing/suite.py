"""The accuracy suite of one op: its own cases, PyTorch's samples, and their in-place, `out=` and strided forms."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from flag_gems.harness.calls import AtenCall, collect, quietly
from flag_gems.harness.tensors import Tensors, scattered
from flag_gems.harness.workers import begin_step
from flag_gems.runtime.backend import get_backend_state, import_tree
from flag_gems.runtime.declare import DECLARATIONS, Declaration, schema_for
from flag_gems.runtime.planning.dtypes import REAL
from flag_gems.runtime.planning.schema import Role
from flag_gems.testing import hooks, invalid, opinfo
from flag_gems.testing.conformance import check_call

LEAST_SHARE_IN_TRITON = 0.95


@dataclass(frozen=True)
class Op:
    """The declarations that share a name."""

    name: str
    declarations: tuple[Declaration, ...]

    @property
    def family(self) -> str:
        return self.declarations[0].family

    @functools.cached_property
    def keys(self) -> list[str]:
        return [key for each in self.declarations for key in each.keys]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys(dtype for each in self.declarations for dtype in each.dtypes))

    @property
    def quick_dtypes(self) -> list[torch.dtype]:
        usual = [dtype for dtype in (torch.bfloat16, torch.float32, torch.int64) if dtype in self.dtypes]
        return usual[:2] or self.dtypes[:1]

    @property
    def opinfos(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.declarations for name in each.opinfos))


@functools.cache
def all_ops() -> dict[str, Op]:
    get_backend_state().load()
    import_tree("flag_gems.testing.cases")
    by_name = collections.defaultdict(list)
    for declaration in DECLARATIONS:
        by_name[declaration.name].append(declaration)
    return {name: Op(name, tuple(by_name[name])) for name in sorted(by_name)}


def own_calls(op: Op, device: str, dtype: torch.dtype) -> Iterator[AtenCall]:
    torch.manual_seed(0)
    for cases in hooks.CASES.get(op.name, ()):
        for case in cases(Tensors(device, dtype)):
            if not isinstance(case, AtenCall):
                yield from collect(case, op.keys)
            elif case.key in op.keys:
                yield case


def other_forms(op: Op, call: AtenCall) -> Iterator[AtenCall]:
    """The call on strided inputs, and through the op's in-place and `out=` overloads that take the same arguments."""
    if call.key not in hooks.NOT_SCATTERED:
        yield call.map_tensors(scattered)
    schema = call.schema
    if schema.written:
        return
    for key in op.keys:
        other = schema_for(key)
        same_op = key.partition(".")[0].rstrip("_") == call.key.partition(".")[0].rstrip("_")
        if not (same_op and other.destinations and other.types[: other.inputs] == schema.types):
            continue
        if other.in_place:
            if isinstance(call.arguments[0], (torch.Tensor, list)):
                yield call.but(key=key)
        elif all(other.roles[position] is Role.TENSOR for position in other.destinations):
            try:
                returned = quietly(call.copy())
            except Exception:
                continue
            results = returned if isinstance(returned, tuple) else (returned,)
            if all(each is not None for each in results):
                for make in (lambda t: t.new_empty(0), lambda t: scattered(torch.zeros_like(t))):
                    yield call.but(key=key, arguments=(*call.arguments, *map(make, results)))


@dataclass
class Report:
    failures: list[str] = field(default_factory=list)
    ran: collections.Counter[str] = field(default_factory=collections.Counter)  # valid calls in Triton, by key
    fell_back: list[str] = field(default_factory=list)  # valid calls that were not meant to
    rejected: int = 0  # invalid calls, for which stock raised and so did we

    def add(self, op: Op, call: AtenCall, reference_device: str | None) -> None:
        begin_step(str(call))
        try:
            outcome = check_call(call, reference_device)
        except AssertionError as failure:
            if not self.failures and failure.__cause__:
                raise
            self.failures.append(str(failure))
            return
        self.rejected += outcome.is_rejected
        if outcome.is_valid and outcome.decline is None:
            self.ran[call.key] += 1
        elif outcome.is_valid and not call.declined and outcome.decline not in hooks.EXPECTED_DECLINES.get(op.name, ()):
            if all(each.dtype in (*REAL, *op.dtypes) for each in call.tensors):
                self.fell_back.append(f"{call}: {outcome.decline}")

    def assert_no_failure(self) -> None:
        assert not self.failures, f"{len(self.failures)} calls differ from stock:\n" + "\n".join(self.failures[:6])

    def assert_ran_in_triton(self) -> None:
        ran, declined = sum(self.ran.values()), len(self.fell_back)
        listed = "\n".join(self.fell_back[:6])
        assert ran and ran >= LEAST_SHARE_IN_TRITON * (ran + declined), f"{ran} ran, {declined} declined:\n{listed}"


def check_op(
    op: Op, device: str, dtype: torch.dtype, quick: bool = False, reference_device: str | None = None
) -> Report:
    """With `quick`, a few of each OpInfo's samples. Every fourth sample is also checked in its other forms."""
    report = Report()
    own = [each for each in own_calls(op, device, dtype) if device == "cpu" or not each.faults]
    most = hooks.QUICK_SAMPLES.get(op.name, 6) if quick else None
    samples = list(opinfo.opinfo_calls(op.opinfos, op.keys, device, dtype, most))
    small = [each for each in (*own, *samples) if not each.faults and all(t.numel() <= 4096 for t in each.tensors)]
    varied = [
        form
        for key in op.keys
        for each in opinfo.spread([each for each in small if each.key == key][::-4], 2 if quick else 8)
        for form in other_forms(op, each)
    ]
    for each in (*own, *samples, *varied):
        report.add(op, each, reference_device)
    return report


def check_errors(op: Op, device: str) -> Report:
    """PyTorch's error inputs, and the op's first case in each ordinary dtype that it does not declare."""
    report = Report()
    declared = torch.float32 if torch.float32 in op.dtypes else op.dtypes[0]
    first = next(own_calls(op, device, declared), None)
    for each in opinfo.error_calls(op.opinfos, op.keys, device):
        report.add(op, each, None)
    for dtype in (dtype for dtype in REAL if first and dtype not in op.dtypes):
        assert first is not None
        report.add(op, first.map_tensors(lambda t: t.detach().to(dtype) if t.dtype is declared else t), None)  # noqa: B023
    return report


def check_spoiled(op: Op, device: str) -> Report:
    """The first call that stock rejects among spoiled forms of the op's cases, for where `check_errors` found none."""
    report = Report()
    first_calls: dict[str, AtenCall] = {}
    for call in own_calls(op, device, torch.float32 if torch.float32 in op.dtypes else op.dtypes[0]):
        if not call.faults:
            first_calls.setdefault(call.key, call)
    forms = (form for call in first_calls.values() for form in itertools.chain([call], other_forms(op, call)))
    for each in itertools.islice(invalid.rejected_by_stock(forms), 1):
        report.add(op, each, None)
    return report
