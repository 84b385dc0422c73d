"""Sinkhorn normalisation of small matrices, R = diag(u) exp(M) diag(v) with unit row and column sums, and its gradient.

The forward divides by the column sums and the row sums in turn. The backward differentiates the fixed point instead of
the steps: dM = (dR - a[:, None] - b[None, :]) * R, where conjugate gradients find the a and b that make its rows and
columns sum to zero. That system is positive semidefinite even if R has not converged, or was rounded.

A program holds a [matrices, S, S] tile in registers.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import backward_op, forward_only, needs_grad
from flag_gems.fused.mhc import reference
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.dispatch.reference import widened
from flag_gems.runtime.dispatch.stock import run_reference
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec
_CONVERGED = tl.constexpr(reference.CONVERGED)
_DECLARATION: dict[str, Any] = dict(name="sinkhorn", dtypes=FLOATS, opinfos=[])


@triton.jit
def _places(count, SIZE: tl.constexpr, LANES: tl.constexpr, BATCH: tl.constexpr):
    matrix = (tl.program_id(0).to(tl.int64) * BATCH + tl.arange(0, BATCH))[:, None, None]
    row, col = tl.arange(0, LANES)[None, :, None], tl.arange(0, LANES)[None, None, :]
    return (matrix * SIZE + row) * SIZE + col, (matrix < count) & (row < SIZE) & (col < SIZE)


@triton.jit
def _sums(x, AXIS: tl.constexpr):
    return tl.sum(x, AXIS, keep_dims=True)


@triton.jit
def gems_sinkhorn(
    out, exps, logits, count, steps, COMPUTE: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BATCH: tl.constexpr
):
    at, inside = _places(count, SIZE, LANES, BATCH)
    matrix = tl.exp(tl.load(logits + at, inside, float("-inf")).to(COMPUTE))
    tl.store(exps + at, matrix, inside)
    for _ in range(steps):
        matrix = tl.where(inside, matrix / _sums(matrix, 1), 0.0)
        matrix = tl.where(inside, matrix / _sums(matrix, 2), 0.0)
    tl.store(out + at, matrix, inside)


@triton.jit
def gems_sinkhorn_backward(
    out, result, grad, count, steps, COMPUTE: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BATCH: tl.constexpr
):
    """Each vector of the solver is a pair: `_a` has an entry for each row, and `_b` for each column."""
    at, inside = _places(count, SIZE, LANES, BATCH)
    matrix, upstream = tl.load(result + at, inside, 0.0).to(COMPUTE), tl.load(grad + at, inside, 0.0).to(COMPUTE)
    residual_a, residual_b = _sums(matrix * upstream, 2), _sums(matrix * upstream, 1)
    a, b, direction_a, direction_b = tl.zeros_like(residual_a), tl.zeros_like(residual_b), residual_a, residual_b
    norm = _sums(residual_a * residual_a, 1) + _sums(residual_b * residual_b, 2)
    floor = _CONVERGED * norm
    for _ in range(steps):
        weighted = matrix * (direction_a + direction_b)
        product_a, product_b = _sums(weighted, 2), _sums(weighted, 1)
        curvature = _sums(direction_a * product_a, 1) + _sums(direction_b * product_b, 2)
        rate = tl.where(norm > floor, norm / curvature, 0.0)
        a, b = a + rate * direction_a, b + rate * direction_b
        residual_a, residual_b = residual_a - rate * product_a, residual_b - rate * product_b
        smaller = _sums(residual_a * residual_a, 1) + _sums(residual_b * residual_b, 2)
        kept = tl.where(norm > floor, smaller / norm, 0.0)
        direction_a, direction_b, norm = residual_a + kept * direction_a, residual_b + kept * direction_b, smaller
    tl.store(out + at, (upstream - a - b) * matrix, inside)


def _launch(p: PlanBuilder, kernel: Any, steps: int, **tensors: Spec) -> None:
    out = tensors["out"]
    valid(out.ndim == 3 and out.shape[1] == out.shape[2], "the matrices must be square")
    count, size, _ = out.shape
    supported(size <= 64, "the matrices are too large")
    if out.numel:
        lanes = next_power_of_2(size)
        batch = max(128 // lanes**2, 1)
        p.launch(
            kernel, cdiv(count, batch), **{name: contiguous(p, each) for name, each in tensors.items()},
            count=Opaque(count), steps=Opaque(steps), COMPUTE=compute_type(out.dtype), SIZE=size, LANES=lanes,
            BATCH=batch, num_warps=cdiv(lanes**2, 1024),
        )  # fmt: skip


@op("flag_gems::sinkhorn(Tensor logits, int steps) -> (Tensor, Tensor)", reference=reference.sinkhorn, **_DECLARATION)
def plan_forward(p: PlanBuilder, logits: Spec, steps: int) -> tuple[Spec, Spec]:
    out, exps = p.empty(logits.shape, logits.dtype), p.empty(logits.shape, logits.dtype)
    _launch(p, gems_sinkhorn, steps, out=out, exps=exps, logits=logits)
    return out, exps


@op(
    "flag_gems::sinkhorn_backward(Tensor result, Tensor grad, int steps) -> Tensor",
    reference=reference.sinkhorn_backward,
    **_DECLARATION,
)
def plan_backward(p: PlanBuilder, result: Spec, grad: Spec, steps: int) -> Spec:
    valid(grad.shape == result.shape and grad.dtype in FLOATS, "the gradient does not match the result")
    out = p.empty(result.shape, compute_type(result.dtype))
    _launch(p, gems_sinkhorn_backward, steps, out=out, result=result, grad=grad)
    return out


_forward = forward_only("sinkhorn", lambda x, steps: (x.new_empty(x.shape), x.new_empty(x.shape)))
_backward = backward_op("sinkhorn_backward", lambda result, *rest: widened(result).new_empty(result.shape))


def sinkhorn_forward(M: Tensor, iters: int = 20) -> tuple[Tensor, Tensor]:
    """The doubly stochastic matrices that the logits (*, S, S) normalise to, and `exp(M)`."""
    logits = M.reshape(M.shape[:-2].numel(), *M.shape[-2:])
    if needs_grad(M):  # `mhc_bwd` gives the gradient of the limit, and not of these steps
        result, exps = run_reference("flag_gems::sinkhorn", "no kernel for the gradient of the steps", logits, iters)
    else:
        result, exps = _forward(logits, iters)
    return result.view(M.shape), exps.view(M.shape)


def mhc_bwd(out: Tensor, dout: Tensor, cg_iters: int | None = None) -> Tensor:
    """The gradient of the logits, in float32, at the limit, from a Sinkhorn result (T, S, S) and its gradient."""
    return _backward(out, dout, 2 * out.shape[-1] if cg_iters is None else cg_iters)
