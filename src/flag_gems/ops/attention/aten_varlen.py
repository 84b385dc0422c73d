"""`_flash_attention_forward` and its backward, which `torch.nn.attention.varlen.varlen_attn` calls.

Operands are (tokens, heads, size) with cumulative lengths, or else (batch, tokens, heads, size). As with the backends
of `F.scaled_dot_product_attention`, either half may go to stock, so both decline dropout.
"""

from __future__ import annotations

from typing import Any

from flag_gems.ops.attention import backends
from flag_gems.ops.attention.backends import Backward, Forward, check_saved, heads_first, like
from flag_gems.ops.attention.backward import plan_backward
from flag_gems.ops.attention.forward import plan_forward
from flag_gems.ops.attention.own_ops import count_sequences
from flag_gems.ops.attention.problem import Attention, Gradients
from flag_gems.ops.attention.varlen import Lengths
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec

FORWARD = "_flash_attention_forward"
BACKWARD = "_flash_attention_backward"
_EXTRAS = "seqused_k, ALiBi, a block table, num_splits or a gradient of the logsumexp"


def _declare(key: str, needs: tuple[str, ...] = ()) -> Any:
    declines = f"dropout; head sizes above 256; {_EXTRAS}"
    return op(key, name=f"aten{key}", dtypes=HALVES, checks_own_dtypes=True, opinfos=(), declines=declines, needs=needs)


def _problem(
    p: PlanBuilder, operands: tuple[TensorSpec, ...], cu_seqlens: tuple[TensorSpec | None, ...], dropout_p: Number,
    causal: bool, scale: Number | None, window: tuple[int | None, ...], extras: tuple[Any, ...],
) -> Attention:  # fmt: skip
    is_packed = cu_seqlens[0] is not None
    supported(all(each is None for each in extras), _EXTRAS)
    supported(not is_packed or p.stock.packs_varlen_lse, "a logsumexp with a row for each sequence")
    valid(all(each.ndim == 4 - is_packed for each in operands), "query, key or value has the wrong number of dims")
    q, k, v = map(heads_first, operands)
    a = backends.flash_problem(p, q, k, v, dropout_p, causal, scale)
    left, right = (None if side is None or side < 0 else side for side in window)
    a.window_left, a.window_right = left, 0 if causal else right
    a.lengths = Lengths(*(each or False for each in cu_seqlens))
    valid(count_sequences(a), "an empty batch")
    if not is_packed and left is None and right is None:
        p.prefer_stock("stock's scaled_dot_product_attention makes this call")
    return a


@_declare(FORWARD, needs=(BACKWARD,))
def forward(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, cu_seqlens_q: TensorSpec | None,
    cu_seqlens_k: TensorSpec | None, max_q: int, max_k: int, dropout_p: Number, is_causal: bool,
    return_debug_mask: bool, scale: Number | None, left: int | None, right: int | None, *extras: Any,
    run: Forward = plan_forward,
) -> tuple[Any, ...]:  # fmt: skip
    a = _problem(p, (q, k, v), (cu_seqlens_q, cu_seqlens_k), dropout_p, is_causal, scale, (left, right), extras)
    valid(not return_debug_mask, "a debug mask without dropout")
    out, lse = like(p, q), p.empty(a.q.shape[4 - q.ndim : 3], compute_type(q.dtype))
    run(p, a, heads_first(out), lse if lse.ndim == 3 else lse.unsqueeze(0))
    return out, lse, *backends.flash_seeds(p), p.empty((0,), q.dtype)


@_declare(BACKWARD)
def backward(
    p: PlanBuilder, grad: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec, out: TensorSpec, lse: TensorSpec,
    cu_seqlens_q: TensorSpec | None, cu_seqlens_k: TensorSpec | None, max_q: int, max_k: int, dropout_p: Number,
    is_causal: bool, seed: TensorSpec, offset: TensorSpec, scale: Number | None, left: int | None, right: int | None,
    *extras: Any, run: Backward = plan_backward,
) -> tuple[Any, ...]:  # fmt: skip
    a = _problem(p, (q, k, v), (cu_seqlens_q, cu_seqlens_k), dropout_p, is_causal, scale, (left, right), extras)
    valid(grad is not None and grad.ndim == out.ndim == q.ndim, "the gradient or the output has the wrong shape")
    grad, out = heads_first(grad), heads_first(out)
    lse = check_saved(a, grad, out, lse.unsqueeze(0) if q.ndim == 3 else lse)
    grads = like(p, q), like(p, k), like(p, v)
    run(p, a, grad, out, lse, Gradients(*map(heads_first, grads)))
    return grads
