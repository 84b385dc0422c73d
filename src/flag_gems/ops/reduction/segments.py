"""`segment_reduce` and its backward."""

from __future__ import annotations

import math
from typing import Any

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.scan import scan
from flag_gems.ops.reduction import segment_kernels as kernels
from flag_gems.ops.reduction.segment_kernels import Backward, Forward, Rows, Segments
from flag_gems.ops.scan import cumulative
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.observe.counters import tally
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.handover import HandOver, takes_over
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

_IDENTITIES = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}
_ALIASES = {"amax": "max", "amin": "min"}
_OPINFOS = ["_segment_reduce"]
_MARGIN_BLOCK = 16384


def _checked_bounds(
    data: TensorSpec, reduce: str, lengths: TensorSpec | None, offsets: TensorSpec | None, axis: int
) -> TensorSpec:
    """The offsets, or else the lengths."""
    bounds = offsets or lengths
    valid(reduce in _IDENTITIES or reduce in _ALIASES, "no such reduction")
    valid(bounds and bounds.dtype in INDICES, "lengths or offsets must be int32 or int64")
    assert bounds is not None
    valid(bounds.on_host == data.on_host, "the devices differ")
    valid(0 < bounds.ndim <= data.ndim, "the data has too few dims")
    valid(bounds.ndim - 1 in (axis, axis + data.ndim), "axis is not the last dim of the lengths or offsets")
    valid(bounds.shape[:-1] == data.shape[: bounds.ndim - 1], "the sizes do not match")
    valid(offsets is None or bounds.shape[-1], "there are no offsets")
    return bounds


def _tile(data: TensorSpec, inner: int, mean: int, fills_device: bool) -> dict[str, Any]:
    """For segments of `mean` rows."""
    columns = next((each for each in (1, 4, 8, 16, 32) if inner <= each), 64)
    if columns >= 8 and mean <= 32 and fills_device:  # a thread takes one vector of one segment's rows
        vector = 16 // data.itemsize if data.aligned and inner % 8 == 0 else 1
        return dict(
            SEGMENTS=64 * vector // columns, ROWS=4 if vector > 1 or mean <= 4 else 8, COLUMNS=columns, num_warps=2
        )
    if mean * columns >= 16384:
        return dict(SEGMENTS=1, ROWS=8192 // columns, COLUMNS=columns, num_warps=16)
    rows = min(4 if mean <= 8 else 16 if mean <= 64 else 128 if mean <= 512 else 1024, 1024 // columns)
    return dict(SEGMENTS=1024 // (rows * columns), ROWS=rows, COLUMNS=columns, num_warps=4)


class _Problem:
    """The data as [outer, rows, inner], and its segments."""

    def __init__(self, p: PlanBuilder, data: TensorSpec, reduce: str, bounds: TensorSpec, has_start: bool) -> None:
        self.p, self.data, self.reduce, axis = p, data, _ALIASES.get(reduce, reduce), bounds.ndim - 1
        self.outer, self.rows, self.inner = (
            math.prod(data.shape[:axis]),
            data.shape[axis],
            math.prod(data.shape[axis + 1 :]),
        )
        self.count = bounds.shape[-1] - has_start
        self.result_shape = (*data.shape[:axis], self.count, *data.shape[axis + 1 :])
        self.used: list[TensorSpec] = []
        ends = self._view(bounds, (self.outer, bounds.shape[-1]))
        if not has_start:
            lengths, ends = ends, p.empty(ends.shape, torch.int64)
            with p.without_routing():
                scan(p, cumulative.SUM, (ends,), lengths, 1, 0)
        outer_stride, stride = ends.strides
        first_end = stride if has_start else 0
        self.segments = Opaque(Segments(ends, first_end, outer_stride, stride, int(has_start), self.count, self.rows))

    def _view(self, x: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
        view = x.view(shape) or elementwise.contiguous(self.p, x).view(shape)
        assert view is not None
        self.used.append(view)
        return view

    def as_rows(self, x: TensorSpec, rows: int) -> Rows:
        view = self._view(x, (self.outer, rows, self.inner))
        return Rows(view, view.strides[0] if self.outer > 1 else 0, *view.strides[1:])

    def initial(self, given: Number | None, dtype: torch.dtype) -> Number | float:
        valid(given is None or given.fits(dtype), "the initial value overflows")
        return _IDENTITIES[self.reduce] if given is None else given.as_float()

    def launch(self, body: Any, tensors: Forward | Backward, is_faulty: TensorSpec | None, label: str) -> None:
        inner, mean = self.inner, self.rows // max(self.count, 1)
        default = _tile(self.data, inner, mean, self.outer * self.count * inner >= 1024 * self.p.hardware.sm_count)
        config = self.p.config(label + "_tile", default, inner=inner, length=mean, segments=self.outer * self.count)
        self.p.launch(
            kernels.gems_segments,
            self.outer * cdiv(self.count, config["SEGMENTS"]) * max(cdiv(inner, config["COLUMNS"]), 1),
            tensors=tensors,
            segments=self.segments,
            inner=inner,
            is_faulty=is_faulty,
            BODY=body,
            REDUCE=self.reduce,
            INDEX=index_type(*self.used),
            **config,
        )


def _forward(
    p: PlanBuilder, problem: _Problem, data: TensorSpec, initial: Number | None, is_faulty: TensorSpec | None
) -> TensorSpec:
    out, start = p.output(problem.result_shape, data.dtype), problem.initial(initial, data.dtype)
    tensors = Forward(
        out=problem.as_rows(out, problem.count),
        data=problem.as_rows(data, problem.rows),
        initial=start,
        of_empty_mean=math.nan if initial is None else start,
        COMPUTE=constant(compute_type(data.dtype)),
    )
    problem.launch(kernels.reduce_segments, tensors, is_faulty, "segment_reduce")
    return out


@op("segment_reduce", dtypes=FLOATS, opinfos=_OPINFOS)
def segment_reduce(
    p: PlanBuilder, data: TensorSpec, reduce: str, lengths: TensorSpec | None, indices: TensorSpec | None,
    offsets: TensorSpec | None, axis: int, unsafe: bool, initial: Number | None,
) -> TensorSpec:  # fmt: skip
    valid(indices is None, "indices are given")
    bounds = _checked_bounds(data, reduce, lengths, offsets, axis)
    if offsets is None and not unsafe:
        valid(bounds.numel, "there are no lengths to check")
        valid(initial is None or initial.fits(data.dtype), "the initial value overflows")
        raise HandOver("the lengths are to be checked")
    return _forward(p, _Problem(p, data, reduce, bounds, offsets is not None), data, initial, None)


@op(
    "flag_gems::_reduce_segments(Tensor data, str reduce, Tensor lengths, Scalar? initial) -> (Tensor, Tensor)",
    name="segment_reduce",
    dtypes=FLOATS,
    opinfos=[],
)
def reduce_segments(
    p: PlanBuilder, data: TensorSpec, reduce: str, lengths: TensorSpec, initial: Number | None
) -> tuple[TensorSpec, TensorSpec]:
    """The result, and whether the segments fail to cover the data."""
    bounds, is_faulty = _checked_bounds(data, reduce, lengths, None, lengths.ndim - 1), p.empty((), torch.int32)
    elementwise.fill(p, is_faulty, 0)
    return _forward(p, _Problem(p, data, reduce, bounds, False), data, initial, is_faulty), is_faulty


@takes_over("segment_reduce")
def _with_checked_lengths(
    key: str, data: torch.Tensor, reduce: str, lengths: torch.Tensor, indices: None = None, offsets: None = None,
    axis: int = 0, unsafe: bool = False, initial: float | None = None,
) -> torch.Tensor:  # fmt: skip
    """Waits for the device, as stock does."""
    out, is_faulty = torch.ops.flag_gems._reduce_segments.default(data, reduce, lengths, initial)
    tally(key).python += 1
    if is_faulty.item():
        raise RuntimeError(f"segment_reduce(): lengths must not be negative, and must sum to data.size({axis})")
    return out


@op("_segment_reduce_backward", dtypes=FLOATS, opinfos=_OPINFOS)
def segment_reduce_backward(
    p: PlanBuilder, grad: TensorSpec, out: TensorSpec, data: TensorSpec, reduce: str, lengths: TensorSpec | None,
    offsets: TensorSpec | None, axis: int, initial: Number | None,
) -> TensorSpec:  # fmt: skip
    bounds = _checked_bounds(data, reduce, lengths, offsets, axis)
    problem = _Problem(p, data, reduce, bounds, offsets is not None)
    valid(grad.shape == out.shape == problem.result_shape, "the gradient or the result has the wrong shape")
    valid(grad.dtype is out.dtype is data.dtype, "the dtypes differ")
    data_grad = p.output(data.shape, data.dtype)
    if not problem.count:
        elementwise.fill(p, data_grad, 0.0)
        return data_grad
    p.launch(
        kernels.gems_segments_zero_margins,
        problem.outer * cdiv(problem.rows * problem.inner, _MARGIN_BLOCK),
        data_grad=data_grad,
        segments=problem.segments,
        inner=Opaque(problem.inner),
        BLOCK=_MARGIN_BLOCK,
    )
    tensors = Backward(
        data_grad=problem.as_rows(data_grad, problem.rows),
        data=problem.as_rows(data, problem.rows),
        grad=problem.as_rows(grad, problem.count),
        out=problem.as_rows(out, problem.count),
        initial=problem.initial(initial if problem.reduce == "prod" else None, data.dtype),
        COMPUTE=constant(compute_type(data.dtype)),
    )
    problem.launch(kernels.spread_gradients, tensors, None, "segment_reduce_backward")
    return data_grad
