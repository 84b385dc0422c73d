"""`randperm`, by sorting random keys."""

from __future__ import annotations

import torch

from flag_gems.engines import elementwise, random
from flag_gems.ops.sampling.discrete import integer, largest_exact
from flag_gems.ops.sorting.sort import sort_into
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import NUMERIC
from flag_gems.runtime.planning.operands import GeneratorSpec, Int64, TensorSpec

_PERMUTED = tuple(dtype for dtype in NUMERIC if dtype is not torch.bfloat16)


@op(
    "randperm.generator_out",
    dtypes=_PERMUTED,
    declines="everything under the default policy, since the permutation differs from stock's",
)
def randperm(p: PlanBuilder, n: int, generator: GeneratorSpec | None) -> TensorSpec:
    """Sorts 64-bit keys. A tie, which is left in order, has odds of n * n / 2**65."""
    given = p.destination()
    assert given is not None
    valid(given.dtype in _PERMUTED and 0 <= n <= largest_exact(given.dtype) + 1, "n is out of range for the dtype")
    p.prefer_stock(random.OTHER_NUMBERS)
    out = p.output((n,), given.dtype, any_layout=True)
    drawn, ordered = p.empty((n,), torch.int64), p.empty((n,), torch.int64)
    order = out if out.dtype is torch.int64 else p.empty((n,), torch.int64)
    random.fill(p, drawn, generator, random.LONG_WORDS, integer, (Int64(0), Int64(0)))
    sort_into(p, ordered, order, drawn, 0, False)
    if order is not out:
        elementwise.copy(p, out, order)
    return out
