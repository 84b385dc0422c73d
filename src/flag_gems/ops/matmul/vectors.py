"""`mv`, `addmv`, `dot` and `addr`: matmuls in which an operand is a vector."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import elementwise_strides
from flag_gems.ops.matmul.gemm import Gemm, PlanGemm, as_batch
from flag_gems.ops.matmul.mm import with_addend
from flag_gems.ops.matmul.portable import plan_portable
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, REAL, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec


def _matrix_by_vector(p: PlanBuilder, matrix: TensorSpec, vector: TensorSpec) -> Gemm:
    """As a row times the transposed matrix."""
    valid(matrix.ndim == 2 and vector.shape == matrix.shape[1:], "the shapes cannot be multiplied")
    valid(matrix.dtype is vector.dtype, "the operands' dtypes differ")
    out = p.output(matrix.shape[:1], matrix.dtype, any_layout=True)
    return Gemm(as_batch(out), as_batch(vector), as_batch(matrix.transpose(0, 1)))


@op("mv", "mv.out", dtypes=FLOATS)
def mv(p: PlanBuilder, matrix: TensorSpec, vector: TensorSpec, *, plan_gemm: PlanGemm = plan_portable) -> TensorSpec:
    gemm = _matrix_by_vector(p, matrix, vector)
    plan_gemm(p, gemm)
    return gemm.out


@op("addmv", "addmv.out", "addmv_", dtypes=FLOATS)
def addmv(
    p: PlanBuilder, addend: TensorSpec, matrix: TensorSpec, vector: TensorSpec, beta: Number, alpha: Number,
    *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    valid(matrix.numel or addend.shape == matrix.shape[:1], "stock does not broadcast the addend of an empty matmul")
    gemm = with_addend(_matrix_by_vector(p, matrix, vector), addend, 1, beta, alpha)
    plan_gemm(p, gemm)
    return gemm.out


@op("vdot", name="vdot", dtypes=FLOATS)
@op("dot", dtypes=FLOATS)
def dot(p: PlanBuilder, x: TensorSpec, y: TensorSpec, *, plan_gemm: PlanGemm = plan_portable) -> TensorSpec:
    valid(x.ndim == 1 and x.shape == y.shape, "the operands must be 1-d and of one length")
    valid(x.dtype is y.dtype, "the operands' dtypes differ")
    out = p.output((), x.dtype)
    plan_gemm(p, Gemm(as_batch(out), as_batch(x), as_batch(y.unsqueeze(1))))
    return out


@triton.jit
def _scaled_outer(x, y, alpha):
    if x.dtype == tl.int1:
        return (alpha != 0) & x & y
    else:
        return alpha.to(x.dtype) * x * y


@triton.jit
def _add_outer(x, y, alpha, addend, beta):
    if x.dtype == tl.int1:
        return addend | _scaled_outer(x, y, alpha)
    else:
        return beta.to(x.dtype) * addend + _scaled_outer(x, y, alpha)


@op("addr", "addr.out", "addr_", dtypes=REAL)
def addr(p: PlanBuilder, addend: TensorSpec, x: TensorSpec, y: TensorSpec, beta: Number, alpha: Number) -> TensorSpec:
    valid(x.ndim == y.ndim == 1, "the operands must be 1-d")
    dtype = torch.promote_types(addend.dtype, torch.promote_types(x.dtype, y.dtype))
    supported(dtype in REAL, "a complex operand")
    for factor in (beta, alpha):
        valid(factor.dtype is not torch.bool or dtype is torch.bool, "a bool factor needs a bool result")
        valid(not factor.is_float or dtype.is_floating_point, "a float factor needs a floating-point result")
        valid(factor.fits(dtype), "a factor overflows")
    shape = (*x.shape, *y.shape)
    operands = [addend.expand(shape), x.unsqueeze(1), y]
    p.elementwise = True
    out = p.output(shape, dtype, elementwise_strides(shape, operands), any_layout=True, casts=True)
    cast = (dtype, compute_type(dtype))
    inputs = [*operands[1:], alpha] if beta.equals(0) else [*operands[1:], alpha, operands[0], beta]
    function = _scaled_outer if len(inputs) == 3 else _add_outer
    elementwise.map_elements(p, function, (out,), inputs, label="addr", casts=[cast] * len(inputs), results=[dtype])
    return out
