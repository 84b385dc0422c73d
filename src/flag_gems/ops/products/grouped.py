"""Grouped products, as mixtures of experts use them. The groups' bounds stay on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.products.epilogue import store
from flag_gems.ops.products.gemm import Multiply, Product, as_batch, length, strides_of
from flag_gems.ops.products.multiply import portable
from flag_gems.ops.products.tiled import accumulate_steps, default_tile, locate_tile, precision_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.dtypes import HALVES
from flag_gems.runtime.operands import Opaque, TensorSpec, contiguous_strides

_MOST_GROUPS = 1024


class Groups(NamedTuple):
    """Group `g` is a range that ends at `ends[g]` and starts where the one before it ends. The others are 3-d.

    With `by_depth` it is a range of K, whose product is `out[g]`. Otherwise it is a range of rows, times `b[g]`.
    """

    out: TensorSpec
    a: TensorSpec
    b: TensorSpec
    ends: TensorSpec
    by_depth: bool

    @property
    def number(self) -> int:
        return self.ends.shape[0]

    @property
    def lanes(self) -> int:
        """The length of a block that holds a number for each group."""
        return 32 if self.number <= 32 else 256 if self.number <= 256 else _MOST_GROUPS

    def features(self) -> dict[str, Any]:
        """The grouped dim has the size of an average group."""
        (_, m, k), n = self.a.shape, self.b.shape[2]
        m, k = (m, cdiv(k, self.number)) if self.by_depth else (cdiv(m, self.number), k)
        return dict(dtype=self.a.dtype, groups=self.number, by_depth=self.by_depth, m=m, n=n, k=k)

    def most_tiles(self, height: int, width: int) -> int:
        _, m, n = self.out.shape
        down = self.number * cdiv(m, height) if self.by_depth else min(m // height + self.number, m)
        return down * cdiv(n, width)


@triton.jit
def read_range(ends, stride, group, count, limit):
    """Clamped, so that bounds that are out of order or too large reach nothing outside the tensors."""
    start = tl.load(ends + (group - 1) * stride, (group > 0) & (group < count), 0)
    start = tl.minimum(tl.maximum(start, 0), limit)
    return start, tl.minimum(tl.maximum(tl.load(ends + group * stride, group < count, 0), start), limit)


@triton.jit
def _add_four(a0, a1, a2, a3, b0, b1, b2, b3):
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3


@triton.jit
def find_rows(work, starts, ends, tiles, tiles_before, tiles_across, BLOCK_M: tl.constexpr):
    """Of tile number `work`: its group, its first row, its group's end, and its place across. The end is 0 if none."""
    mine = ((tiles_before <= work) & (work < tiles_before + tiles)).to(tl.int32)
    groups = tl.arange(0, starts.shape[0])
    chosen = (mine * groups, mine * starts, mine * ends, mine * (work - tiles_before))
    group, start, end, tile = tl.reduce(chosen, 0, _add_four)
    down, across = locate_tile(tile, tl.maximum(tl.cdiv(end - start, BLOCK_M), 1), tiles_across, 16)
    return group, start + down * BLOCK_M, end, across


@triton.jit
def gems_grouped_mm(
    out, a, b, out_strides, a_strides, b_strides, bounds, bounds_stride, count, M, N, K,
    BY_DEPTH: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    work, tiles_across = tl.program_id(0), tl.cdiv(N, BLOCK_N)
    if BY_DEPTH:
        tiles_down = tl.cdiv(M, BLOCK_M)
        group = work // (tiles_down * tiles_across)
        down, across = locate_tile(work % (tiles_down * tiles_across), tiles_down, tiles_across, 16)
        row, row_end = down * BLOCK_M, M
        depth, depth_end = read_range(bounds, bounds_stride, group, count, K)
        steps = tl.cdiv(depth_end - depth, BLOCK_K)
    else:
        starts, ends = read_range(bounds, bounds_stride, tl.arange(0, LANES), count, M)
        tiles = tl.cdiv(ends - starts, BLOCK_M) * tiles_across
        group, row, row_end, across = find_rows(
            work, starts, ends, tiles, tl.cumsum(tiles, 0) - tiles, tiles_across, BLOCK_M
        )
        depth, depth_end = 0, K
        steps = tl.where(row_end > 0, tl.cdiv(K, BLOCK_K), 0)
    rows = row.to(INDEX) + tl.arange(0, BLOCK_M)
    columns = across.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = accumulate_steps(
        tl.zeros((BLOCK_M, BLOCK_N), tl.float32), a, b + group.to(tl.int64) * b_strides[0], a_strides, b_strides,
        rows, columns, tl.cast(depth, INDEX), steps, row_end, N, depth_end, BLOCK_K, PRECISION,
    )  # fmt: skip
    store(out, out_strides, sums, group, rows, columns, row_end, N)


def portable_groups(p: PlanBuilder, groups: Groups) -> None:
    out, a, b, ends, by_depth = groups
    (_, m, k), n = a.shape, b.shape[2]
    precision, features = precision_of(p, a.dtype), groups.features()
    config = p.config("grouped_mm", default_tile(p, groups.number, features["m"], n, a.itemsize, precision), **features)
    out_strides, a_strides, b_strides = map(strides_of, (out, a, b))
    p.launch(
        gems_grouped_mm,
        groups.most_tiles(config["BLOCK_M"], config["BLOCK_N"]),
        *(out, a, b, out_strides, a_strides, b_strides, *map(Opaque, (ends, ends.strides[0], groups.number))),
        M=length(m, a_strides[1], out_strides[1]),
        N=length(n, b_strides[2], out_strides[2]),
        K=length(k, a_strides[2], b_strides[1]),
        BY_DEPTH=by_depth,
        LANES=groups.lanes,
        PRECISION=precision,
        INDEX=index_type(out, a, b),
        **config,
    )


def _check_layout(p: PlanBuilder, x: TensorSpec) -> None:
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    by_column = down == 1 and across >= max(rows, 1)
    valid(by_column or (across == 1 and down >= max(columns, 1)), "neither rows nor columns are contiguous")
    valid(not (across if by_column else down) * x.itemsize % 16, "a stride is no multiple of 16 bytes")
    valid(x.aligned or not p.stock.has_gpu_limits, "an operand is not aligned")


@op(
    "_grouped_mm",
    dtypes=(*HALVES, torch.float32),
    opinfos=[],
    declines=f"more than {_MOST_GROUPS} groups",
)
def grouped_mm(
    p: PlanBuilder, a: TensorSpec, b: TensorSpec, ends: TensorSpec | None, bias: TensorSpec | None,
    dtype: torch.dtype | None,
    *, multiply: Multiply = portable, multiply_groups: Callable[[PlanBuilder, Groups], None] = portable_groups,
) -> TensorSpec:  # fmt: skip
    valid(a.ndim in (2, 3) and b.ndim in (2, 3) and a.shape[-1] == b.shape[-2], "the shapes cannot be multiplied")
    valid(b.dtype is a.dtype and dtype in (None, a.dtype) and bias is None, "a bias, or dtypes that differ")
    valid((ends is None) == (a.ndim == b.ndim == 3), "offsets go with 2-d operands")
    valid(ends is None or (ends.ndim == 1 and ends.dtype is torch.int32), "the offsets are no int32 vector")
    count = (a if ends is None else ends).shape[0]
    valid(all(x.ndim == 2 or x.shape[0] == count for x in (a, b)), "the numbers of groups differ")
    _check_layout(p, a)
    _check_layout(p, b)
    *outer, n = (*([count] if a.ndim == b.ndim else []), a.shape[-2], b.shape[-1])
    lanes = 16 // a.itemsize if p.stock.pads_grouped_mm_rows else 1
    out = p.output((*outer, n), a.dtype, contiguous_strides((*outer, cdiv(n, lanes) * lanes)))
    product = Product(as_batch(out), as_batch(a), as_batch(b))
    if ends is None:
        multiply(p, product)
    elif count and out.numel:
        supported(count <= _MOST_GROUPS, "too many groups")
        product = product.transposed() if a.ndim == 3 else product
        multiply_groups(p, Groups(product.out, product.a, product.b, ends, a.ndim == b.ndim))
    return out
