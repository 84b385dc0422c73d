"""RoPE in every layout that models write it in: one op for q, or q and k, as (batch, token, head, feature).

| `pairing` | Pair i of the first 2n features | It is written to |
|---|---|---|
| halves | (i, n + i) | the same places |
| interleaved | (2i, 2i + 1) | the same places |
| deinterleaves | (2i, 2i + 1) | (i, n + i), as in DeepSeek-V3 |

cos and sin are (batch or 1, token, n), or with `per_feature` have a column for each of the result's 2n features.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.binding import differentiable
from flag_gems.fused.rope import reference
from flag_gems.fused.rope.rope import launch_rotary
from flag_gems.ops.matmul.gemm import IN_ORDER, Start
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import TensorSpec

Spec = TensorSpec
PAIRINGS = ("halves", "interleaved", "deinterleaves")


@op(
    "flag_gems::rotate(Tensor q, Tensor? k, Tensor cos, Tensor sin, str pairing, bool per_feature, bool inverse,"
    " ScalarType dtype, bool heads_outer) -> (Tensor, Tensor)",
    reference=reference.rotate,
    name="rotary",
    dtypes=FLOATS,
    opinfos=[],
)
def plan_rotate(
    p: PlanBuilder, q: Spec, k: Spec | None, cos: Spec, sin: Spec, pairing: str, per_feature: bool, inverse: bool,
    dtype: torch.dtype, heads_outer: bool, *, start: Start = IN_ORDER,
) -> tuple[Spec, Spec]:  # fmt: skip
    """With `heads_outer`, the results have heads before tokens in memory. That of a missing k is empty."""
    valid(pairing in PAIRINGS, f"the pairing must be one of {', '.join(PAIRINGS)}")
    sources = [each for each in (q, k) if each]
    valid(all(each.ndim == 4 for each in sources) and dtype in FLOATS, "q and k must be floats with four dims")
    outs = []
    for x in sources:
        _, tokens, heads, size = x.shape
        outs.append(p.empty(x.shape, dtype, (heads * tokens * size, size, tokens * size, 1) if heads_outer else None))
    orders = (pairing != "halves", pairing == "interleaved")
    reads, writes = orders[::-1] if inverse else orders
    launch_rotary(p, sources, outs, (cos, sin), None, reads, start, per_feature, inverse, interleaved_out=writes)
    return outs[0], outs[1] if k else p.empty((0,), dtype)


def _fake(q: Tensor, k: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    dtype, order = rest[-2], (0, 2, 1, 3) if rest[-1] else (0, 1, 2, 3)

    def result(x: Tensor) -> Tensor:
        return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)

    return result(q), q.new_empty(0, dtype=dtype) if k is None else result(k)


def _save(ctx: Any, result: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *options: Any) -> None:
    ctx.save_for_backward(cos, sin)
    pairing, per_feature, inverse = options[:3]
    dtype = q.dtype if k is None else torch.promote_types(q.dtype, k.dtype)
    ctx.options, ctx.has_k = (pairing, per_feature, not inverse, dtype, False), k is not None


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> Any:
    grad_q, grad_k = rotate(grad_q, grad_k if ctx.has_k else None, *ctx.saved_tensors, *ctx.options)
    return grad_q, grad_k if ctx.has_k else None, *[None] * 7


rotate = differentiable("rotate", _fake, _save, _backward, constants=(2, 3))
