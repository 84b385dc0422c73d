"""softmax(x) = exp(x - max(x)) / sum(exp(x - max(x))), log_softmax, and their gradients, along any dim.

This file picks a strategy from the length and layout of the rows. softmax_kernels.py has the kernels and each mode's
formula.

| Rows                               | Strategy       | One program                                                    |
|------------------------------------|----------------|----------------------------------------------------------------|
| of a small tensor                  | `_small`       | holds whole rows; all layouts share a few compiled variants    |
| short, and without vector loads    | `_short`       | holds many rows, each in a few lanes of a warp                 |
| contiguous, fit in registers       | `_inner_dim`   | holds one or more whole rows, and reads each once              |
| along an outer dim, and short      | `_outer_dim`   | holds many adjacent rows, so that its loads are coalesced      |
| contiguous, longer (a vocabulary)  | `_split_rows`  | holds part of a row, and exchanges its max and sum: `lookback` |
| all others                         | `_two_passes`  | an online softmax reduction, then an elementwise launch        |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise, lookback
from flag_gems.engines.layout import cdiv, coalesce, index_type, next_power_of_2
from flag_gems.engines.lines import in_pieces
from flag_gems.engines.promotion import promote_types
from flag_gems.engines.reduction import SUM, Reducer, add, reduce, reduced_shape
from flag_gems.engines.transposing import is_worth_tiling
from flag_gems.ops.reduction import softmax_kernels as kernels
from flag_gems.ops.reduction.logsumexp import EXPONENTIALS
from flag_gems.ops.reduction.softmax_kernels import INF, Operand, Options, factor_of, shift_of
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.symbolic import gcd
from flag_gems.runtime.planning.variants import constant

_SOFTMAX, _SAFE, _LOG = kernels.SOFTMAX.value, kernels.SAFE.value, kernels.LOG.value
_SOFTMAX_BACKWARD, _LOG_BACKWARD = kernels.SOFTMAX_BACKWARD.value, kernels.LOG_BACKWARD.value
_LABELS = ("softmax", "safe_softmax", "log_softmax", "softmax_backward", "log_softmax_backward")

_SMALL = 65536  # elements, up to which every layout shares a few variants
_LONGEST_SMALL = 4096  # and as many rows
_LONGEST_NARROW = 1024
_LONGEST_SHORT = 127
_REGISTER_BUDGET = 16384  # float32 values in one program, such that two programs still fit on an SM
_SHORTEST_WITH_EDGES = 128
_LARGE = 1 << 19  # elements, from which short programs would be bound by the rate at which they start
_FEWEST_TO_LAG = 1 << 23  # elements. On an H100 lagging costs 16% at 3 million, and gains 26% at 50 million.


@triton.jit
def _shift_and_factor(row_max, total, MODE: tl.constexpr):
    total = tl.where(tl.abs(row_max) == INF, total * tl.where(row_max < 0, 0, row_max - row_max), total)
    return shift_of(row_max), factor_of(total, MODE)


@triton.jit
def _product(grad, y):
    return grad * y


_FORWARD_SUMS = EXPONENTIALS._replace(finish=_shift_and_factor)
_BACKWARD_SUMS = {_SOFTMAX_BACKWARD: Reducer(add, (0,), map=_product), _LOG_BACKWARD: SUM}


class _Rows:
    """One call, seen as a batch of rows. The result is contiguous."""

    def __init__(self, p: PlanBuilder, mode: int, out: TensorSpec, ins: Sequence[TensorSpec], dim: int) -> None:
        self.p, self.mode, self.dim, self.tensors = p, mode, dim, (out, *ins)
        self.length = out.shape[dim]
        self.count = out.numel // self.length
        self.steps = [each.strides[dim] for each in self.tensors]
        across = [each.select(dim, 0) for each in self.tensors]
        self.batch, self.strides = coalesce(across[0].shape, [each.strides for each in across])
        self.vector = 16 // min([each.itemsize for each in self.tensors])
        self.compute = compute_type(out.dtype)
        self.is_precise = out.itemsize >= 4
        self.label = _LABELS[mode]
        self.features = dict(rows=self.count, length=self.length, dtype=ins[0].dtype, backward=len(ins) == 2)

    def plan(self) -> None:
        out, *ins = self.tensors
        budget = _REGISTER_BUDGET * 4 // (len(ins) * self.compute.itemsize)
        if out.numel <= _SMALL and max(self.count, self.length) <= _LONGEST_SMALL and not self._is_long_and_plain():
            self._small()
        elif self.steps[0] > 1 and self.length * 2 * self.vector <= budget and self._is_coalesced():
            self._outer_dim()
        elif self.steps[0] > 1 or max(self.steps) > 1:
            self._two_passes()
        elif self.length <= _LONGEST_SHORT and not self._has_vectors_along():
            self._short()
        elif self.length <= budget or self._fills_an_sm():
            self._inner_dim()
        else:
            self._split_rows()

    def _is_long_and_plain(self) -> bool:
        """Long contiguous rows, however few, are worth a variant with vector loads."""
        is_contiguous = all(step == 1 for step in self.steps)
        return self.length > _LONGEST_NARROW and self.length % self.vector == 0 and is_contiguous

    def _fills_an_sm(self) -> bool:
        """16-bit rows move too few bytes to hide an exchange between programs, so one double-size program wins."""
        is_half_forward = len(self.tensors) == 2 and self.tensors[0].itemsize == 2
        return (
            is_half_forward
            and 3 * _REGISTER_BUDGET // 2 < self.length <= 2 * _REGISTER_BUDGET
            and self.p.hardware.warp_size == 32
        )

    def _hint(self, value: int) -> Any:
        return 1 if value == 1 else Multiple(value, self.vector) if value % self.vector == 0 else Opaque(value)

    def _options(self, edge: int = 0, scalar: int = 0) -> Options:
        index = index_type(*self.tensors)
        return Options(*map(constant, (self.mode, self.is_precise, self.compute, index, edge, scalar)))

    def _is_coalesced(self) -> bool:
        """Whether `_outer_dim` would use most of each sector that it loads, or there are too few for that to matter."""
        return not is_worth_tiling(self.p, self.tensors[0].numel) or all(
            strides[-1] <= 2 or (step == 1 and (self.length >= 16 or strides[-1] == self.length))
            for strides, step in zip(self.strides, self.steps)
        )

    def _has_vectors_along(self) -> bool:
        strides = [stride for each in self.strides for stride in each]
        return gcd(self.length, *strides) % self.vector == 0 and all(each.aligned for each in self.tensors)

    def _has_vectors_across(self, i: int) -> bool:
        *outer, last = self.strides[i]
        is_whole = gcd(self.steps[i], self.batch[-1], *outer) % self.vector == 0
        return self.vector > 1 and last == 1 and is_whole and self.tensors[i].aligned

    def _hinted(self) -> tuple[Operand, tuple[Operand, ...], tuple[Any, ...]]:
        out, *ins = (
            Operand(each, tuple(map(self._hint, strides)), self._hint(step))
            for each, strides, step in zip(self.tensors, self.strides, self.steps)
        )
        return out, tuple(ins), (constant(0), *map(self._hint, self.batch[1:]))

    def _edge(self) -> int:
        """Rows of an odd length get wide accesses if each is equally misaligned in all the operands."""
        layouts = list(zip(self.strides, self.steps))
        is_alike = all(each.aligned for each in self.tensors) and layouts[1:] == layouts[:-1]
        return self.vector if self.length % self.vector and self.length >= _SHORTEST_WITH_EDGES and is_alike else 0

    def _small(self) -> None:
        rows, block, warps = (8, 32, 4) if self.length <= 32 else (1, 512, 4) if self.length <= 512 else (1, 4096, 16)
        padding = 2 - len(self.batch)
        out, *ins = (
            Operand(each, (0,) * padding + strides, step)
            for each, strides, step in zip(self.tensors, self.strides, self.steps)
        )
        self.p.launch(
            kernels.whole_rows, cdiv(self.count, rows), out=Opaque(out), ins=Opaque(ins),
            batch=Opaque((1,) * padding + self.batch), rows=Opaque(self.count), length=Opaque(self.length),
            options=self._options(), ROWS=rows, BLOCK=block, AXIS=1, num_warps=warps, label=self.label,
        )  # fmt: skip

    def _short(self) -> None:
        lanes, pieces = in_pieces(self.length)
        default = dict(ROWS_EACH=2 if pieces == 2 and self.tensors[0].numel >= _LARGE else 1, num_warps=4)
        config = self.p.config("softmax_short_rows", default, **self.features)
        rows = config["ROWS_EACH"] * config["num_warps"] * self.p.hardware.warp_size // lanes
        out, *ins = (
            Operand(Opaque(each), Opaque(strides), 1 if step == 1 else Opaque(step))
            for each, strides, step in zip(self.tensors, self.strides, self.steps)
        )
        self.p.launch(
            kernels.short_rows, cdiv(self.count, rows), out=out, ins=tuple(ins), batch=Opaque(self.batch),
            rows=Opaque(self.count), length=Opaque(self.length), options=self._options(), ROWS=rows, LANES=lanes,
            PIECES=pieces, num_warps=config["num_warps"], label=self.label,
        )  # fmt: skip

    def _inner_dim(self) -> None:
        """A thread loads THREAD_BYTES, and a program has at least `num_warps`."""
        default = dict(THREAD_BYTES=64 if self.length > 2048 else 32, num_warps=4)
        if self.length % self.vector and self.length <= _LONGEST_NARROW:  # one warp exchanges less about a row
            is_wide = self.tensors[1].itemsize > 2 and (self.length > 128 or len(self.tensors) > 2)
            loaded = 32 if self.tensors[0].numel < _LARGE else 128 if is_wide else 64
            default = dict(THREAD_BYTES=loaded, num_warps=1)
        config = self.p.config("softmax_rows", default, ragged=self.length % self.vector != 0, **self.features)
        per_warp = 32 * max(config["THREAD_BYTES"] // sum([each.itemsize for each in self.tensors[1:]]), 1)
        block = next_power_of_2(self.length)
        rows = max(config["num_warps"] * per_warp // block, 1)
        warps = min(max(rows * block // per_warp, 1), 16 if block <= _REGISTER_BUDGET else 32)
        out, ins, batch = self._hinted()
        self.p.launch(
            kernels.whole_rows, cdiv(self.count, rows), out=out, ins=ins, batch=batch, rows=Opaque(self.count),
            length=self._hint(self.length), options=self._options(self._edge()), ROWS=rows, BLOCK=block, AXIS=1,
            num_warps=warps, label=self.label,
        )  # fmt: skip

    def _outer_dim(self) -> None:
        """Shorter vectors give a thread more elements of fewer rows, so less of the reduction crosses threads."""
        block, inputs = next_power_of_2(self.length), len(self.tensors) - 1
        config = self.p.config("softmax_columns", dict(PER_THREAD=32, num_warps=4), **self.features)
        per_thread = config["PER_THREAD"] // inputs
        self.vector = min(max(per_thread // block, self.vector // 4, 1), self.vector)
        rows = max(32 * config["num_warps"] * per_thread // block, 8 * self.vector * (4 if block <= 128 else 1))
        warps = min(rows * block // (32 * per_thread), 16)
        out, ins, batch = self._hinted()
        scalar = sum([1 << i for i, step in enumerate(self.steps) if step != 1 and not self._has_vectors_across(i)])
        self.p.launch(
            kernels.whole_rows, cdiv(self.count, rows), out=out, ins=ins, batch=batch, rows=self._hint(self.count),
            length=Opaque(self.length), options=self._options(scalar=scalar), ROWS=rows, BLOCK=block, AXIS=0,
            num_warps=warps, label=self.label,
        )  # fmt: skip

    def _split_rows(self) -> None:
        """A part has HELD elements, or twice that in a row too long for so many parts.

        16-bit rows move too few bytes to hide the wait for a row's other parts, so large tensors of them lag.
        """
        ins = self.tensors[1:]
        lags = ins[0].itemsize == 2 and ins[0].numel >= _FEWEST_TO_LAG
        default = dict(HELD=4096 if lags else 8192, LAGS=lags, num_warps=4 if lags else 8)
        config = self.p.config("softmax_board", default, **self.features, lags=lags)
        for times in (1, 2) if self.compute is torch.float32 else ():
            block, warps, lags = config["HELD"] * times // len(ins), config["num_warps"] * times, bool(config["LAGS"])
            parts, size = cdiv(self.length, block), block * len(ins) * ins[0].itemsize
            # Without a lag, all of a row's programs must be resident at once. Two of the smaller size fit on an SM.
            is_resident = lags or parts * times <= 2 * self.p.hardware.sm_count
            if is_resident and lookback.fits(self.p, self.count, parts, warps):
                programs, exchange, words = lookback.prepare(self.p, self.count, parts, size, warps, lags)
                out, sources, batch = self._hinted()
                return self.p.launch(
                    kernels.split_rows, programs, out=out, ins=sources, batch=batch, length=self._hint(self.length),
                    exchange=exchange, options=self._options(self._edge()), BLOCK=block, WORDS=words, LAGS=lags,
                    num_warps=warps, label=self.label,
                )  # fmt: skip
        self._two_passes()

    def _two_passes(self) -> None:
        p, (out, *ins), label = self.p, self.tensors, self.label
        reducer, is_forward = _BACKWARD_SUMS.get(self.mode, _FORWARD_SUMS), len(ins) == 1
        sums = [p.empty(reduced_shape(out.shape, (self.dim,), True), self.compute) for _ in reducer.start]
        summed, mode = ins[:1] if self.mode == _LOG_BACKWARD else ins, constant(self.mode)
        reduce(p, reducer, sums, summed, (self.dim,), label=label, accumulator=self.compute, finish_args=(mode,))
        inputs = (*ins, *sums, mode, self.is_precise)
        casts: list[elementwise.Casts] = [*[(None, self.compute)] * 3, (None, None), (None, None)]
        fn = kernels.forward_result if is_forward else kernels.backward_result
        elementwise.map_elements(p, fn, (out,), inputs, label=label, casts=casts)


def _plan(p: PlanBuilder, mode: int, ins: Sequence[TensorSpec], dim: int, dtype: torch.dtype) -> TensorSpec:
    dim = ins[0].wrap_dim(dim)
    out = p.output(ins[0].shape, dtype)
    if out.numel:
        first, *others = (each if each.ndim else each.unsqueeze(0) for each in (out, *ins))
        _Rows(p, mode, first, others, dim).plan()
    return out


def _forward(p: PlanBuilder, mode: int, x: TensorSpec, dim: int, half_to_float: bool) -> TensorSpec:
    valid(
        not half_to_float or (x.dtype is torch.float16 and p.stock.softmax_half_to_float),
        "half_to_float needs float16 on a GPU",
    )
    return _plan(p, mode, (x,), dim, torch.float32 if half_to_float else x.dtype)


def _backward(p: PlanBuilder, mode: int, grad: TensorSpec, y: TensorSpec, dim: int, dtype: torch.dtype) -> TensorSpec:
    valid(grad.shape == y.shape and grad.dtype is y.dtype, "the gradient does not match the result")
    half_to_float = dtype is torch.float16 and grad.dtype is torch.float32 and p.stock.softmax_half_to_float
    valid(dtype is grad.dtype or half_to_float, "the gradient has the wrong dtype")
    return _plan(p, mode, (grad, y), dim, dtype)


@op("_softmax", "_softmax.out", dtypes=FLOATS)
def softmax(p: PlanBuilder, x: TensorSpec, dim: int, half_to_float: bool = False) -> TensorSpec:
    return _forward(p, _SOFTMAX, x, dim, half_to_float)


@op("_log_softmax", "_log_softmax.out", dtypes=FLOATS)
def log_softmax(p: PlanBuilder, x: TensorSpec, dim: int, half_to_float: bool = False) -> TensorSpec:
    return _forward(p, _LOG, x, dim, half_to_float)


@op(
    "_safe_softmax",
    dtypes=FLOATS,
    checks_own_dtypes=True,
    opinfos=["torch.ops.aten._safe_softmax.default"],
    declines="a `dtype` that narrows the input",
)
def safe_softmax(p: PlanBuilder, x: TensorSpec, dim: int, dtype: torch.dtype | None) -> TensorSpec:
    dtype = dtype or x.dtype
    valid(dtype in FLOATS, "dtype must be a floating-point type")
    supported(x.dtype in FLOATS and promote_types(x.dtype, dtype) is dtype, "a dtype that narrows the input")
    return _plan(p, _SAFE, (x,), dim, dtype)


@op("_softmax_backward_data", "_softmax_backward_data.out", dtypes=FLOATS, opinfos=["softmax"])
def softmax_backward(p: PlanBuilder, grad: TensorSpec, y: TensorSpec, dim: int, dtype: torch.dtype) -> TensorSpec:
    return _backward(p, _SOFTMAX_BACKWARD, grad, y, dim, dtype)


@op("_log_softmax_backward_data", "_log_softmax_backward_data.out", dtypes=FLOATS, opinfos=["log_softmax"])
def log_softmax_backward(p: PlanBuilder, grad: TensorSpec, y: TensorSpec, dim: int, dtype: torch.dtype) -> TensorSpec:
    return _backward(p, _LOG_BACKWARD, grad, y, dim, dtype)
