"""`mm`, `bmm`, `addmm`, `baddbmm` and `addbmm`: out = beta * addend + alpha * (a @ b).

These planners check the call and build a `Gemm`. `plan_gemm` adds the launches, and an architecture passes its own.
"""

from __future__ import annotations

import torch

from flag_gems.ops.matmul import epilogue
from flag_gems.ops.matmul.gemm import Gemm, PlanGemm, as_batch
from flag_gems.ops.matmul.portable import plan_portable
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec


def check_operands(a: TensorSpec, b: TensorSpec, ndim: int) -> None:
    valid(a.ndim == b.ndim == ndim, "an operand has the wrong number of dims")
    valid(a.shape[-1] == b.shape[-2] and a.shape[:-2] == b.shape[:-2], "the shapes cannot be multiplied")
    valid(a.dtype is b.dtype, "the operands' dtypes differ")


def _gemm(p: PlanBuilder, a: TensorSpec, b: TensorSpec, ndim: int, dtype: torch.dtype | None = None) -> Gemm:
    check_operands(a, b, ndim)
    valid(
        dtype in (None, a.dtype) or (dtype is torch.float32 and a.dtype in HALVES), "the result cannot have that dtype"
    )
    shape = (*a.shape[:-1], b.shape[-1])
    if dtype and ndim == 3 and p.stock.has_gpu_limits:
        given = p.destination()
        valid(given is None or given.shape == shape, "stock does not resize this output")
    out = p.output(shape, dtype or a.dtype, any_layout=True)
    return Gemm(as_batch(out), as_batch(a), as_batch(b))


def with_addend(gemm: Gemm, addend: TensorSpec, ndim: int, beta: Number, alpha: Number) -> Gemm:
    """As in BLAS, an operand whose factor is 0 is not read, so that its NaNs do not spread."""
    out, a, b = gemm.out, gemm.a, gemm.b
    valid(addend.dtype in (a.dtype, out.dtype), "the addend's dtype differs")
    valid(addend.ndim <= ndim, "the addend has too many dims")
    addend = addend.expand(out.shape)
    plain_alpha, plain_beta = alpha.equals(1), beta.equals(1)
    for factor, is_one in ((alpha, plain_alpha), (beta, plain_beta)):
        valid(is_one or factor.fits(compute_type(a.dtype)), "a factor overflows")
    if not a.numel or (not plain_alpha and alpha.equals(0)):
        a, b, plain_alpha = a.narrow(2, 0, 0), b.narrow(1, 0, 0), True
    gemm = Gemm(out, a, b, alpha=None if plain_alpha else alpha)
    if not plain_beta and beta.equals(0):
        return gemm
    return gemm._replace(addend=addend, beta=None if plain_beta else beta)


def _without_dtype(name: str) -> list[str]:
    return overloads(name, where=lambda schema: "out_dtype" not in schema.names)


def _with_dtype(name: str) -> list[str]:
    return overloads(name, where=lambda schema: "out_dtype" in schema.names)


@op(*overloads("mm"), dtypes=FLOATS)
def mm(
    p: PlanBuilder,
    a: TensorSpec,
    b: TensorSpec,
    dtype: torch.dtype | None = None,
    *,
    plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:
    gemm = _gemm(p, a, b, 2, dtype)
    plan_gemm(p, gemm)
    return gemm.out


@op(*overloads("bmm"), dtypes=FLOATS, declines="`out_dtype` with an `out=` of another shape")
def bmm(
    p: PlanBuilder,
    a: TensorSpec,
    b: TensorSpec,
    dtype: torch.dtype | None = None,
    *,
    plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:
    gemm = _gemm(p, a, b, 3, dtype)
    plan_gemm(p, gemm)
    return gemm.out


@op(*_with_dtype("addmm"), name="addmm", dtypes=FLOATS)
def addmm_dtype(
    p: PlanBuilder, addend: TensorSpec, a: TensorSpec, b: TensorSpec, dtype: torch.dtype | None, beta: Number,
    alpha: Number, *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    valid(a.dtype in FLOATS, "the operands must be floating point")
    gemm = with_addend(_gemm(p, a, b, 2, dtype), addend, 2, beta, alpha)
    plan_gemm(p, gemm)
    return gemm.out


@op(*_without_dtype("addmm"), "addmm_", dtypes=FLOATS)
def addmm(
    p: PlanBuilder, addend: TensorSpec, a: TensorSpec, b: TensorSpec, beta: Number, alpha: Number,
    *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    return addmm_dtype(p, addend, a, b, None, beta, alpha, plan_gemm=plan_gemm)


@op("_addmm_activation", "_addmm_activation.out", dtypes=FLOATS, opinfos=[])
def addmm_activation(
    p: PlanBuilder, addend: TensorSpec, a: TensorSpec, b: TensorSpec, beta: Number, alpha: Number, use_gelu: bool,
    *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    gelu = epilogue.GELU_TANH if p.stock.addmm_gelu_is_tanh else epilogue.GELU
    gemm = with_addend(_gemm(p, a, b, 2), addend, 2, beta, alpha)
    plan_gemm(p, gemm._replace(activation=(gelu if use_gelu else epilogue.RELU).value))
    return gemm.out


@op(*_with_dtype("baddbmm"), name="baddbmm", dtypes=FLOATS)
def baddbmm_dtype(
    p: PlanBuilder, addend: TensorSpec, a: TensorSpec, b: TensorSpec, dtype: torch.dtype | None, beta: Number,
    alpha: Number, *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    valid(a.dtype in FLOATS, "the operands must be floating point")
    gemm = with_addend(_gemm(p, a, b, 3, dtype), addend, 3, beta, alpha)
    plan_gemm(p, gemm)
    return gemm.out


@op(*_without_dtype("baddbmm"), "baddbmm_", dtypes=FLOATS)
def baddbmm(
    p: PlanBuilder, addend: TensorSpec, a: TensorSpec, b: TensorSpec, beta: Number, alpha: Number,
    *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    return baddbmm_dtype(p, addend, a, b, None, beta, alpha, plan_gemm=plan_gemm)


@op("addbmm", "addbmm.out", "addbmm_", dtypes=FLOATS, declines="an in-place call that enlarges its tensor")
def addbmm(p: PlanBuilder, addend: TensorSpec, a: TensorSpec, b: TensorSpec, beta: Number, alpha: Number) -> TensorSpec:
    check_operands(a, b, 3)
    out = p.output((a.shape[1], b.shape[2]), a.dtype, any_layout=True)
    plan_portable(p, with_addend(Gemm(as_batch(out), a, b), addend, 2, beta, alpha))
    return out
