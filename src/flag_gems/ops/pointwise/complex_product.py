"""`mul` with a complex operand, as in rotary embeddings: (a + bi)(c + di) = (ac - bd) + (ad + bc)i.

Triton has no complex types. A complex64 travels as one int64, so that the elementwise kernels give it wide accesses.
A call with a complex128 has its own kernel, whose tiles are [element, part]. As in stock, a real operand gets an
imaginary part of 0.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines.elementwise import Casts, map_elements
from flag_gems.engines.indexing import dot, unravel
from flag_gems.engines.layout import cdiv, coalesce, index_type
from flag_gems.engines.maths import convert
from flag_gems.engines.pointwise import pointwise_output
from flag_gems.engines.promotion import Operand, result_type
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import REAL, compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

_BLOCK = 256


@triton.jit
def _product(a, b, c, d):
    return a * c - b * d, a * d + b * c


@triton.jit
def _unpack(x):
    if x.dtype == tl.int64:
        return x.to(tl.int32).to(tl.float32, bitcast=True), (x >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    else:
        return x, tl.zeros_like(x)


@triton.jit
def _packed_product(x, y):
    real, imaginary = _product(*_unpack(x), *_unpack(y))
    return real.to(tl.uint32, bitcast=True).to(tl.int64) | imaginary.to(tl.int32, bitcast=True).to(tl.int64) << 32


@triton.jit
def _pairs(data, strides, coordinates):
    return data + (2 * dot(coordinates, strides)[:, None] + tl.arange(0, 2)[None, :])


@triton.jit
def _read(data, strides, coordinates, mask, IS_COMPLEX: tl.constexpr, DTYPE: tl.constexpr):
    if IS_COMPLEX:
        return tl.split(tl.load(_pairs(data, strides, coordinates), mask[:, None]).to(DTYPE))
    else:
        zero = tl.zeros(mask.shape, DTYPE)
        if data.dtype.is_ptr():
            return convert(tl.load(data + dot(coordinates, strides), mask), DTYPE), zero
        else:
            return tl.broadcast_to(convert(data, DTYPE), mask.shape), zero


@triton.jit
def gems_mul_complex(
    out, x, y, out_strides, x_strides, y_strides, shape, n, X_IS_COMPLEX: tl.constexpr,
    Y_IS_COMPLEX: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Strides count whole elements. A real operand may be a number."""
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    at, mask = unravel(index, shape), index < n
    a, b = _read(x, x_strides, at, mask, X_IS_COMPLEX, DTYPE)
    c, d = _read(y, y_strides, at, mask, Y_IS_COMPLEX, DTYPE)
    real, imaginary = _product(a, b, c, d)
    tl.store(_pairs(out, out_strides, at), tl.join(real, imaginary).to(out.dtype.element_ty), mask[:, None])


def _as_real(x: Any) -> Any:
    """As `torch.view_as_real`."""
    if not x.dtype.is_complex:
        return x
    shape, strides = (*x.shape, 2), (*(2 * each for each in x.strides), 1)
    return TensorSpec(x.operand_index, shape, strides, x.dtype.to_real(), x.aligned, x.on_host, x.byte_offset)


def _multiply_pairs(p: PlanBuilder, out: TensorSpec, x: Operand, y: Operand, real: torch.dtype) -> None:
    still = (0,) * out.ndim
    strides = [each.expand(out.shape).strides if isinstance(each, TensorSpec) else still for each in (out, x, y)]
    shape, walks = coalesce(out.shape, strides)
    parts = [_as_real(each) for each in (out, x, y)]
    p.launch(
        gems_mul_complex,
        cdiv(out.numel, _BLOCK),
        out=parts[0],
        x=parts[1],
        y=parts[2],
        out_strides=Opaque(walks[0]),
        x_strides=Opaque(walks[1]),
        y_strides=Opaque(walks[2]),
        shape=Opaque(shape),
        n=Opaque(out.numel),
        X_IS_COMPLEX=x.dtype.is_complex,
        Y_IS_COMPLEX=y.dtype.is_complex,
        DTYPE=real,
        INDEX=index_type(*[each for each in parts if isinstance(each, TensorSpec)]),
        BLOCK=_BLOCK,
    )


def complex_product(p: PlanBuilder, x: Operand, y: Operand) -> TensorSpec:
    operands: list[Any] = [p.number(each) if isinstance(each, TensorSpec) and each.on_host else each for each in (x, y)]
    supported(all(each.dtype.is_complex or each.dtype in REAL for each in operands), "an operand of a narrow dtype")
    common = result_type(
        p, [_as_real(each).select(each.ndim, 0) if each.dtype.is_complex else each for each in operands]
    )
    supported(common is not torch.float16, "dtype complex32")
    real = compute_type(common)
    out = pointwise_output(p, operands, real.to_complex())
    inputs: list[Any] = [each.as_float() if isinstance(each, Number) else each for each in operands]
    if real is torch.float32 and all(each.dtype is not torch.complex128 for each in (out, *inputs)):
        casts: list[Casts] = [(None, None if each.dtype.is_complex else real) for each in inputs]
        packed = [each.bitcast(torch.int64) if each.dtype.is_complex else each for each in inputs]
        map_elements(p, _packed_product, (out.bitcast(torch.int64),), packed, label="mul", casts=casts)
    elif out.numel:
        _multiply_pairs(p, out, inputs[0], inputs[1], real)
    return out
