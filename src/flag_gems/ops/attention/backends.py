"""The four fused backends of `F.scaled_dot_product_attention`.

They compute the same thing and differ in what they accept, where a causal mask is anchored, and how results are laid
out. Each forward saves exactly what its stock backward expects, so either half of a pair may go to stock. For the same
reason, both halves decline dropout unless the kernels draw stock's very mask.

A vendor's override calls these planners with its own kernels' planner as `run`, and says if that `draws_mask`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from flag_gems.engines.layout import cdiv, like_strides, strides_in_order
from flag_gems.ops.attention.backward import plan_backward
from flag_gems.ops.attention.forward import plan_forward
from flag_gems.ops.attention.online_softmax import LseFormat
from flag_gems.ops.attention.problem import Attention, Gradients, check_limits, check_operands
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec

Forward = Callable[[PlanBuilder, Attention, TensorSpec, TensorSpec | None], None]
Backward = Callable[[PlanBuilder, Attention, TensorSpec, TensorSpec, TensorSpec, Gradients], None]

FLASH = "_scaled_dot_product_flash_attention"
EFFICIENT = "_scaled_dot_product_efficient_attention"
CUDNN = "_scaled_dot_product_cudnn_attention"
CPU_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
DROPOUT = "dropout, whose mask would differ from stock's"
STRIDED_HEAD = "a last stride other than 1, which stock misreads"

# The GPU backends that take a mask. Their backward kernels may multiply the logsumexp by log2(e), so it stays finite.
MASKED_LSE = LseFormat(empty_row=0.0, lowest=-2e38)
_CPU_LSE = LseFormat(empty_row=0.0, lowest=-math.inf)
_DTYPES = {FLASH: HALVES, EFFICIENT: (*HALVES, torch.float32), CUDNN: HALVES, CPU_FLASH: FLOATS}


def _declare(key: str) -> Any:
    forward = key.removesuffix("_backward")
    return op(
        key,
        name=key.lstrip("_"),
        dtypes=_DTYPES[forward],
        checks_own_dtypes=True,
        opinfos=("nn.functional.scaled_dot_product_attention",),
        declines=f"dropout{', except on Hopper' * (forward == CUDNN)}; the debug mask; head sizes above 256",
        needs=(f"{key}_backward",) if key == forward else (),
    )


def _check_call(
    p: PlanBuilder, key: str, q: TensorSpec, k: TensorSpec, v: TensorSpec, dropout_p: Number | None
) -> None:
    check_operands(q, k, v)
    check_limits(q, k, v)
    valid(q.dtype in FLOATS, "query, key and value must be floating-point")
    supported(dropout_p is None or dropout_p.equals(0), DROPOUT)
    if p.stock.has_gpu_limits:
        valid(q.dtype in _DTYPES[key], "a dtype that this backend rejects")
        valid(key == CPU_FLASH or (_is_vectorised(q) and _is_vectorised(k) and _is_vectorised(v)), "unaligned heads")


def _is_vectorised(x: TensorSpec) -> bool:
    return x.strides[3] == 1 and not x.shape[3] * x.itemsize % 16


def tokens_first(p: PlanBuilder, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    """A new (batch, heads, tokens, ...) tensor whose tokens are outside its heads in memory."""
    return p.empty(shape, dtype, strides_in_order(shape, (3, 1, 2, 0)[4 - len(shape) :]))


def heads_first(x: TensorSpec) -> TensorSpec:
    """(batch, tokens, heads, size), or the same without the batch, as (batch, heads, tokens, size)."""
    return (x.unsqueeze(0) if x.ndim == 3 else x).transpose(1, 2)


def like(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    return p.empty(x.shape, x.dtype, like_strides(x))


def full_bias(bias: TensorSpec | None, q: TensorSpec, k: TensorSpec) -> TensorSpec | None:
    return None if bias is None else bias.expand((*q.shape[:3], k.shape[2]))


def check_saved(a: Attention, grad: TensorSpec | None, out: TensorSpec, lse: TensorSpec | None) -> TensorSpec:
    """Returns the logsumexp as (batch, heads, queries or more)."""
    valid(grad is not None and lse is not None, "no gradient or no logsumexp")
    assert grad is not None and lse is not None
    valid(grad.shape == out.shape == (*a.q.shape[:3], a.v.shape[3]), "the gradient or the output has the wrong shape")
    valid(
        grad.dtype is out.dtype is a.q.dtype and lse.dtype is compute_type(a.q.dtype),
        "a saved tensor has a wrong dtype",
    )
    if lse.shape[3:] == (1,):
        lse = lse.select(3, 0)
    fits = lse.ndim == 3 and lse.shape[:2] == a.q.shape[:2] and lse.shape[2] >= a.q.shape[2]
    valid(fits, "the logsumexp must be (batch, heads, queries or more)")
    return lse


def flash_problem(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, dropout_p: Number, causal: bool, scale: Number | None
) -> Attention:
    _check_call(p, FLASH, q, k, v, dropout_p)
    valid(v.shape[3] == q.shape[3], "the value's head size differs")
    return Attention("flash", q, k, v, scale, window_right=0 if causal else None, bottom_right=True)


def flash_seeds(p: PlanBuilder) -> tuple[TensorSpec, TensorSpec]:
    if p.stock.flash_seed_is_scalar:
        return p.empty((), torch.int64), p.empty((), torch.int64)
    return p.empty((2,), torch.uint64), p.empty((), torch.uint64)


@_declare(FLASH)
def flash(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, dropout_p: Number, is_causal: bool,
    return_debug_mask: bool, scale: Number | None, *, run: Forward = plan_forward,
) -> tuple[Any, ...]:  # fmt: skip
    a = flash_problem(p, q, k, v, dropout_p, is_causal, scale)
    valid(not return_debug_mask, "a debug mask without dropout")
    out, lse = like(p, q), p.empty(q.shape[:3], compute_type(q.dtype))
    run(p, a, out, lse)
    return out, lse, None, None, q.shape[2], k.shape[2], *flash_seeds(p), p.empty((0,), q.dtype)


@_declare(f"{FLASH}_backward")
def flash_backward(
    p: PlanBuilder, grad: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec, out: TensorSpec, lse: TensorSpec,
    cum_seq_q: TensorSpec | None, cum_seq_k: TensorSpec | None, max_q: int, max_k: int, dropout_p: Number,
    is_causal: bool, seed: TensorSpec, offset: TensorSpec, scale: Number | None, *, run: Backward = plan_backward,
) -> tuple[Any, ...]:  # fmt: skip
    valid(cum_seq_q is None and cum_seq_k is None, "cumulative lengths with dense operands")
    a = flash_problem(p, q, k, v, dropout_p, is_causal, scale)
    into = Gradients(like(p, q), like(p, k), like(p, v))
    run(p, a, grad, out, check_saved(a, grad, out, lse), into)
    return into.q, into.k, into.v


def _efficient(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, bias: TensorSpec | None, dropout_p: Number,
    causal: bool, scale: Number | None,
) -> Attention:  # fmt: skip
    _check_call(p, EFFICIENT, q, k, v, dropout_p)
    valid(q.shape[1] == k.shape[1], "GQA, which the memory-efficient backend lacks")
    if bias is not None:
        valid(bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype is q.dtype, "the bias has a wrong shape or dtype")
        aligned = bias.strides[3] == 1 and not any(stride * bias.itemsize % 16 for stride in strides_of(bias)[:3])
        valid(aligned or not p.stock.has_gpu_limits, "an unaligned bias")
    return Attention("efficient", q, k, v, scale, bias, window_right=0 if causal else None, lse_format=MASKED_LSE)


@_declare(EFFICIENT)
def efficient(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, bias: TensorSpec | None, compute_lse: bool,
    dropout_p: Number, is_causal: bool, scale: Number | None, *, run: Forward = plan_forward,
) -> tuple[Any, ...]:  # fmt: skip
    a = _efficient(p, q, k, v, bias, dropout_p, is_causal, scale)
    out = tokens_first(p, (*q.shape[:3], v.shape[3]), q.dtype)
    length = cdiv(q.shape[2], 32) * 32 if p.stock.pads_attention_lse else q.shape[2]
    lse = p.empty((*q.shape[:2], length if compute_lse else 0), compute_type(q.dtype))
    run(p, a, out, lse if compute_lse else None)
    seed, offset = (p.empty((), torch.int64, on_host=p.stock.attention_seed_on_host) for _ in range(2))
    return out, lse, seed, offset


@_declare(f"{EFFICIENT}_backward")
def efficient_backward(
    p: PlanBuilder, grad: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec, bias: TensorSpec | None,
    out: TensorSpec, lse: TensorSpec, seed: TensorSpec, offset: TensorSpec, dropout_p: Number,
    wanted: tuple[bool, ...], is_causal: bool, scale: Number | None, *, run: Backward = plan_backward,
) -> tuple[Any, ...]:  # fmt: skip
    a = _efficient(p, q, k, v, bias, dropout_p, is_causal, scale)
    grad_bias = None
    if wanted[3]:
        valid(bias is not None, "the gradient of a bias that is absent")
        strides = strides_in_order((*q.shape[:3], cdiv(k.shape[2], 16) * 16), (3, 2, 1, 0))
        grad_bias = p.empty((*q.shape[:3], k.shape[2]), q.dtype, strides)
    grad_q, grad_k, grad_v = (tokens_first(p, each.shape, q.dtype) for each in (q, k, v))
    into = Gradients(grad_q, grad_k, grad_v, grad_bias)
    run(p, a, grad, out, check_saved(a, grad, out, lse), into)
    return into[:4]


def _cudnn(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, bias: TensorSpec | None, dropout_p: Number,
    causal: bool, scale: Number | None, random_state: tuple[TensorSpec, ...], draws_mask: bool,
) -> Attention:  # fmt: skip
    _check_call(p, CUDNN, q, k, v, None if draws_mask else dropout_p)
    valid(q.numel and k.numel and v.numel, "empty operands")
    if bias is not None:
        valid(2 <= bias.ndim <= 4 and bias.dtype is q.dtype, "the bias has a wrong rank or dtype")
        if bias.ndim == 3:  # its first dim is taken for the heads, and must broadcast to one head
            valid(bias.shape[0] == 1, "a bias of three dims")
    bias = full_bias(bias, q, k)
    a = Attention("cudnn", q, k, v, scale, bias, window_right=0 if causal else None, lse_format=MASKED_LSE)
    if not dropout_p.equals(0):
        valid(dropout_p.within(0, 1), "the dropout probability must be between 0 and 1")
        fits = all(each and each.numel == 1 and each.dtype is torch.int64 and not each.on_host for each in random_state)
        valid(fits, "the seed and the offset must each be one int64 on the device")
        a.dropout, a.random_state = dropout_p, random_state
    return a


@_declare(CUDNN)
def cudnn(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, bias: TensorSpec | None, compute_lse: bool,
    dropout_p: Number, is_causal: bool, return_debug_mask: bool, scale: Number | None, *, run: Forward = plan_forward,
    draws_mask: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    random_state = p.empty((), torch.int64), p.empty((), torch.int64)
    a = _cudnn(p, q, k, v, bias, dropout_p, is_causal, scale, random_state, draws_mask)
    supported(a.dropout is None or not return_debug_mask, "the debug mask")
    if v.shape[3] == q.shape[3]:
        out = like(p, q)
    else:
        shape = (*q.shape[:3], v.shape[3])
        out = p.empty(shape, q.dtype, strides_in_order(shape, sorted(range(4), key=lambda dim: q.strides[dim] or 1)))
    lse = p.empty((*q.shape[:3], 1), compute_type(q.dtype)) if compute_lse else None
    run(p, a, out, lse and lse.select(3, 0))
    return out, lse, None, None, q.shape[2], k.shape[2], *random_state, None


@_declare(f"{CUDNN}_backward")
def cudnn_backward(
    p: PlanBuilder, grad: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec, out: TensorSpec, lse: TensorSpec,
    seed: TensorSpec, offset: TensorSpec, bias: TensorSpec | None, cum_seq_q: TensorSpec | None,
    cum_seq_k: TensorSpec | None, max_q: int, max_k: int, dropout_p: Number, is_causal: bool, scale: Number | None,
    *, run: Backward = plan_backward, draws_mask: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    valid(cum_seq_q is None and cum_seq_k is None, "cumulative lengths with dense operands")
    a = _cudnn(p, q, k, v, bias, dropout_p, is_causal, scale, (seed, offset), draws_mask)
    into = Gradients(like(p, q), like(p, k), like(p, v))
    run(p, a, grad, out, check_saved(a, grad, out, lse), into)
    return into.q, into.k, into.v


def _cpu_flash(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, dropout_p: Number,
    causal: bool, scale: Number | None,
) -> Attention:  # fmt: skip
    _check_call(p, CPU_FLASH, q, k, v, dropout_p)
    valid(v.shape[3] == q.shape[3], "the value's head size differs")
    valid(not p.stock.needs_unit_strides or q.strides[3] == k.strides[3] == v.strides[3] == 1, STRIDED_HEAD)
    fits = mask is None or (mask.ndim in (2, 4) and mask.dtype in (q.dtype, torch.float32))
    valid(fits, "the mask must be 2-d or 4-d, in float32 or the query's dtype")
    bias = full_bias(mask, q, k)
    return Attention("cpu", q, k, v, scale, bias, window_right=0 if causal else None, lse_format=_CPU_LSE)


@_declare(CPU_FLASH)
def cpu_flash(
    p: PlanBuilder, q: TensorSpec, k: TensorSpec, v: TensorSpec, dropout_p: Number, is_causal: bool,
    mask: TensorSpec | None, scale: Number | None,
) -> tuple[Any, ...]:  # fmt: skip
    a = _cpu_flash(p, q, k, v, mask, dropout_p, is_causal, scale)
    out, lse = like(p, q), tokens_first(p, q.shape[:3], compute_type(q.dtype))
    plan_forward(p, a, out, lse)
    return out, lse


@_declare(f"{CPU_FLASH}_backward")
def cpu_flash_backward(
    p: PlanBuilder, grad: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec, out: TensorSpec, lse: TensorSpec,
    dropout_p: Number, is_causal: bool, mask: TensorSpec | None, scale: Number | None,
) -> tuple[Any, ...]:  # fmt: skip
    a = _cpu_flash(p, q, k, v, mask, dropout_p, is_causal, scale)
    grad_q, grad_k, grad_v = (tokens_first(p, each.shape, q.dtype) for each in (q, k, v))
    plan_backward(p, a, grad, out, check_saved(a, grad, out, lse), Gradients(grad_q, grad_k, grad_v))
    return grad_q, grad_k, grad_v
