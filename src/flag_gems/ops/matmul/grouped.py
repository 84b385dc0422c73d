"""`_grouped_mm`, the grouped GEMM of mixture-of-experts layers. The group offsets are read only on the device.

Grouped along M, out[rows of g] = a[rows of g] @ b[g]. Grouped along K, as for a weight's gradient,
out[g] = a[:, range of g] @ b[range of g]. One program computes one tile. Along M it finds its group from a prefix sum
of the groups' tile counts; the grid is an upper bound, and the surplus programs store nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.matmul.epilogue import store
from flag_gems.ops.matmul.gemm import Gemm, PlanGemm, as_batch, length, strides_of
from flag_gems.ops.matmul.portable import plan_portable
from flag_gems.ops.matmul.tiled import accumulate_steps, default_tile, locate_tile, precision_of
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES
from flag_gems.runtime.planning.operands import Opaque, TensorSpec, contiguous_strides

_MAX_GROUPS = 1024


class Groups(NamedTuple):
    """A grouped GEMM. Group `g` is the range from `ends[g - 1]`, or 0, to `ends[g]`. `out`, `a` and `b` are 3-d.

    With `along_k` it is a range of K, whose result is `out[g]`. Otherwise it is a range of rows, times `b[g]`.
    """

    out: TensorSpec
    a: TensorSpec
    b: TensorSpec
    ends: TensorSpec
    along_k: bool

    @property
    def number(self) -> int:
        return self.ends.shape[0]

    @property
    def lanes(self) -> int:
        """The number of groups, padded to one of a few block sizes."""
        return 32 if self.number <= 32 else 256 if self.number <= 256 else _MAX_GROUPS

    def features(self) -> dict[str, Any]:
        """For heuristics and routing. The grouped dim has an average group's size. `by_depth` means along K."""
        (_, m, k), n = self.a.shape, self.b.shape[2]
        m, k = (m, cdiv(k, self.number)) if self.along_k else (cdiv(m, self.number), k)
        return dict(dtype=self.a.dtype, groups=self.number, by_depth=self.along_k, m=m, n=n, k=k)

    def most_tiles(self, block_m: int, block_n: int) -> int:
        _, m, n = self.out.shape
        tiles_m = self.number * cdiv(m, block_m) if self.along_k else min(m // block_m + self.number, m)
        return tiles_m * cdiv(n, block_n)


@triton.jit
def read_range(ends, stride, group, count, limit):
    """A group's start and end. They are clamped, so that bad offsets cannot cause an out-of-bounds access."""
    start = tl.load(ends + (group - 1) * stride, (group > 0) & (group < count), 0)
    start = tl.minimum(tl.maximum(start, 0), limit)
    return start, tl.minimum(tl.maximum(tl.load(ends + group * stride, group < count, 0), start), limit)


@triton.jit
def _add_four(a0, a1, a2, a3, b0, b1, b2, b3):
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3


@triton.jit
def find_rows(work, offsets, stride, groups, count, M, tiles_n, BLOCK_M: tl.constexpr):
    """For tile number `work`: its group, first row, group's end, and index along N. A surplus tile's end is 0.

    `groups` is a range of at least `count` numbers.
    """
    starts, ends = read_range(offsets, stride, groups, count, M)
    tiles = tl.cdiv(ends - starts, BLOCK_M) * tiles_n
    tiles_before = tl.cumsum(tiles, 0) - tiles
    mine = ((tiles_before <= work) & (work < tiles_before + tiles)).to(tl.int32)
    chosen = (mine * groups, mine * starts, mine * ends, mine * (work - tiles_before))
    group, start, end, tile = tl.reduce(chosen, 0, _add_four)
    tile_m, tile_n = locate_tile(tile, tl.maximum(tl.cdiv(end - start, BLOCK_M), 1), tiles_n, 16)
    return group, start + tile_m * BLOCK_M, end, tile_n


class Offsets(NamedTuple):
    ends: TensorSpec
    stride: int
    groups: int


class Dims(NamedTuple):
    M: int | Opaque
    N: int | Opaque
    K: int | Opaque


@triton.jit
def gems_grouped_mm(
    out, a, b, out_strides, a_strides, b_strides, offsets, dims,
    ALONG_K: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    work, tiles_n = tl.program_id(0), tl.cdiv(dims.N, BLOCK_N)
    if ALONG_K:
        tiles_m = tl.cdiv(dims.M, BLOCK_M)
        group = work // (tiles_m * tiles_n)
        tile_m, tile_n = locate_tile(work % (tiles_m * tiles_n), tiles_m, tiles_n, 16)
        row, row_end = tile_m * BLOCK_M, dims.M
        k_start, k_end = read_range(offsets.ends, offsets.stride, group, offsets.groups, dims.K)
        steps = tl.cdiv(k_end - k_start, BLOCK_K)
    else:
        group, row, row_end, tile_n = find_rows(
            work, offsets.ends, offsets.stride, tl.arange(0, LANES), offsets.groups, dims.M, tiles_n, BLOCK_M
        )
        k_start, k_end = 0, dims.K
        steps = tl.where(row_end > 0, tl.cdiv(dims.K, BLOCK_K), 0)
    rows = row.to(INDEX) + tl.arange(0, BLOCK_M)
    columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = accumulate_steps(
        tl.zeros((BLOCK_M, BLOCK_N), tl.float32), a, b + group.to(tl.int64) * b_strides[0], a_strides, b_strides,
        rows, columns, tl.cast(k_start, INDEX), steps, row_end, dims.N, k_end, BLOCK_K, PRECISION,
    )  # fmt: skip
    store(out, out_strides, acc, group, rows, columns, row_end, dims.N)


def portable_groups(p: PlanBuilder, groups: Groups) -> None:
    out, a, b, ends = groups.out, groups.a, groups.b, groups.ends
    (_, m, k), n = a.shape, b.shape[2]
    precision, features = precision_of(p, a.dtype), groups.features()
    config = p.config("grouped_mm", default_tile(p, groups.number, features["m"], n, a.itemsize, precision), **features)
    out_strides, a_strides, b_strides = map(strides_of, (out, a, b))
    p.launch(
        gems_grouped_mm,
        groups.most_tiles(config["BLOCK_M"], config["BLOCK_N"]),
        out=out,
        a=a,
        b=b,
        out_strides=out_strides,
        a_strides=a_strides,
        b_strides=b_strides,
        offsets=Opaque(Offsets(ends=ends, stride=ends.strides[0], groups=groups.number)),
        dims=Dims(
            M=length(m, a_strides[1], out_strides[1]),
            N=length(n, b_strides[2], out_strides[2]),
            K=length(k, a_strides[2], b_strides[1]),
        ),
        ALONG_K=groups.along_k,
        LANES=groups.lanes,
        PRECISION=precision,
        INDEX=index_type(out, a, b),
        **config,
    )


def _check_layout(p: PlanBuilder, x: TensorSpec) -> None:
    (rows, columns), (row_stride, column_stride) = x.shape[-2:], x.strides[-2:]
    is_column_major = row_stride == 1 and column_stride >= max(rows, 1)
    is_row_major = column_stride == 1 and row_stride >= max(columns, 1)
    valid(is_column_major or is_row_major, "an operand must be row-major or column-major")
    pitch = column_stride if is_column_major else row_stride
    valid(not pitch * x.itemsize % 16, "strides must be multiples of 16 bytes")
    valid(x.aligned or not p.stock.has_gpu_limits, "an operand is not aligned")


@op(
    "_grouped_mm",
    dtypes=(*HALVES, torch.float32),
    opinfos=[],
    declines=f"more than {_MAX_GROUPS} groups",
)
def grouped_mm(
    p: PlanBuilder, a: TensorSpec, b: TensorSpec, ends: TensorSpec | None, bias: TensorSpec | None,
    dtype: torch.dtype | None,
    *, plan_gemm: PlanGemm = plan_portable, plan_groups: Callable[[PlanBuilder, Groups], None] = portable_groups,
) -> TensorSpec:  # fmt: skip
    valid(a.ndim in (2, 3) and b.ndim in (2, 3) and a.shape[-1] == b.shape[-2], "the shapes cannot be multiplied")
    valid(
        b.dtype is a.dtype and dtype in (None, a.dtype) and bias is None,
        "the dtypes must match, and there can be no bias",
    )
    valid((ends is None) == (a.ndim == b.ndim == 3), "offsets must be given exactly when an operand is 2-d")
    valid(ends is None or (ends.ndim == 1 and ends.dtype is torch.int32), "the offsets must be a 1-d int32 tensor")
    count = (a if ends is None else ends).shape[0]
    valid(all(x.ndim == 2 or x.shape[0] == count for x in (a, b)), "the numbers of groups differ")
    _check_layout(p, a)
    _check_layout(p, b)
    *outer, n = (*([count] if a.ndim == b.ndim else []), a.shape[-2], b.shape[-1])
    lanes = 16 // a.itemsize if p.stock.pads_grouped_mm_rows else 1
    out = p.output((*outer, n), a.dtype, contiguous_strides((*outer, cdiv(n, lanes) * lanes)))
    gemm = Gemm(as_batch(out), as_batch(a), as_batch(b))
    if ends is None:
        plan_gemm(p, gemm)
    elif count and out.numel:
        supported(count <= _MAX_GROUPS, "too many groups")
        gemm = gemm.transposed() if a.ndim == 3 else gemm
        plan_groups(p, Groups(gemm.out, gemm.a, gemm.b, ends, a.ndim == b.ndim))
    return out
