"""The softmax family, down each of its paths."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from flag_gems.harness.calls import AtenCall, call, tensors_in
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.reduction.sums import Layouts, main_layouts, with_special_values
from flag_gems.testing.hooks import Cases, cases, comparison


def _layouts(t: Tensors) -> Layouts:
    yield t(3, 2, 4).transpose(0, 2), 1
    yield t(3, 4099), 1
    yield t(1, 16400) if t.on_cpu else t(3, 128256), 1
    yield t(2 if t.on_cpu else 300, 16411), 1
    yield t(4500, 3), 0


def _more_layouts(t: Tensors) -> Layouts:
    yield t(3, 300), 1
    yield t(3, 1032), 1
    yield t(130, 509), 1
    yield t(2, 4104), 1
    yield t.unaligned(2, 4200), 1
    yield t(2, 30, 1104), 1
    yield t(), 0
    yield t(3, 0), 1


def _masked_rows(t: Tensors) -> Iterator[torch.Tensor]:
    """Rows with long runs of -inf, with nothing else, and with a NaN or +inf."""
    yield with_special_values(t)
    for x in (t(4, 16411), t(4200, 4).t()):
        x[:, :-9], x[1] = -torch.inf, -torch.inf
        x[2, 5], x[3, 5] = torch.nan, torch.inf
        yield x


@cases("softmax", "log_softmax", "safe_softmax")
def forwards(t: Tensors) -> Cases:
    for x, dim in (*_layouts(t), *((each, 1) for each in _masked_rows(t))):
        yield call("_softmax", x * 3, dim, False)
        yield call("_log_softmax", x * 3, dim, False)
    for x, dim in _more_layouts(t):
        yield call("_softmax", x, dim, False)
    yield call("_log_softmax", t(2, 32001), 1, False)
    yield from (call("_safe_softmax", x, 1) for x in _masked_rows(t))
    yield call("_safe_softmax", t(3, 9), 0, torch.float64)
    for key in ("_softmax", "_log_softmax"):
        yield call(key, t(3, 4099), 1, True)
        yield call(key, t(3, 4), 2, False)


@cases("softmax_backward", "log_softmax_backward")
def backwards(t: Tensors) -> Cases:
    for x, dim in _layouts(t):
        yield call("_softmax_backward_data", torch.randn_like(x), x.softmax(dim), dim, t.dtype)
        yield call("_log_softmax_backward_data", torch.randn_like(x), x.log_softmax(dim), dim, t.dtype)
    for x, dim in _more_layouts(t):
        yield call("_softmax_backward_data", x, t(*x.shape).softmax(dim), dim, t.dtype)
    yield call("_log_softmax_backward_data", t(3, 1).expand(3, 4200), t(3, 4200).log_softmax(1), 1, t.dtype)
    if t.dtype is torch.float32 and not t.on_cpu:
        for key in ("_softmax_backward_data", "_log_softmax_backward_data"):
            yield call(key, t(3, 4099), t(3, 4099).softmax(1), 1, torch.float16)


@comparison("_softmax.out", "_log_softmax.out", "_softmax_backward_data.out", "_log_softmax_backward_data.out")
def as_functional(written: AtenCall, ours: list[torch.Tensor], *_: object) -> None:
    """Stock writes to some `out=` tensors wrongly, so its functional form is the standard."""
    functional = call(written.key.partition(".")[0], *written.arguments[: written.schema.inputs])
    tolerance = 16 * torch.finfo(ours[0].dtype).eps
    torch.testing.assert_close(ours, tensors_in(functional()), equal_nan=True, rtol=tolerance, atol=tolerance)


@cases("logsumexp")
def sums_of_exponentials(t: Tensors) -> Cases:
    for x, dim in (*main_layouts(t), (with_special_values(t), 1), (t(3, 0), 1)):
        yield call("logsumexp", x, [dim])
    yield call("logsumexp", t(3, 4), [])
    yield call("logsumexp", t(3, 4), [], True)
