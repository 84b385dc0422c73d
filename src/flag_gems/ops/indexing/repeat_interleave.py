"""`repeat_interleave` of positions. Its other overloads decompose into this and `index_select`.

    out[i] = the number of elements of cumsum(repeats) that are <= i

A program finds a block of `out` by binary search.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.indexing.index_sort import lower_bound
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import INDICES
from flag_gems.runtime.planning.operands import TensorSpec

_BLOCK = 512


@triton.jit(debug=True, do_not_specialize=["n", "size", "step"])
def gems_repeat_interleave(out, ends, n, size, step, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, lower_bound(ends, n, at + 1, step), at < size)
    rises = tl.load(ends + at, at < n, 0) >= tl.load(ends + at - 1, (at > 0) & (at < n), 0)
    tl.device_assert(rises & (tl.load(ends + n - 1) == size), "repeats are negative, or do not add up to output_size")


@op(
    "flag_gems::_positions_of_runs(Tensor ends, int size, ScalarType dtype) -> Tensor",
    name="repeat_interleave",
    dtypes=INDICES,
    opinfos=[],
)
def positions_of_runs(p: PlanBuilder, ends: TensorSpec, size: int, dtype: torch.dtype) -> TensorSpec:
    n = ends.numel
    valid(n and size >= 0, "no runs, or a negative size")
    ends = elementwise.contiguous(p, ends)
    out = p.output((size,), dtype)
    p.launch(
        gems_repeat_interleave,
        cdiv(max(n, size), _BLOCK),
        out=out,
        ends=ends,
        n=n,
        size=size,
        step=1 << n.bit_length() - 1,
        BLOCK=_BLOCK,
    )
    return out


@op("repeat_interleave.Tensor", dtypes=INDICES, composed=True)
def repeat_interleave(repeats: torch.Tensor, output_size: int | None = None) -> torch.Tensor:
    valid(repeats.ndim == 1 and repeats.dtype in INDICES, "repeats must be a 1-d integer tensor")
    supported(len(repeats) < 2**30, "2**30 repeats or more")
    if not len(repeats):
        return torch.empty_like(repeats)
    ends = repeats.cumsum(0)
    if output_size is None:
        output_size, least = torch.stack((ends[-1], repeats.min().long())).tolist()
        valid(least >= 0, "a negative repeat")
    valid(output_size >= 0, "a negative size")
    return torch.ops.flag_gems._positions_of_runs.default(ends, output_size, repeats.dtype)
