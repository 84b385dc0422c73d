"""The experts' grouped GEMM with 4-bit or 8-bit weights: out[rows of e] = x[rows of e] @ dequantise(w[e]).T + bias[e]

w is (E, N, K), or (E, N, K / 2) with two weights to a byte, the low nibble first. Scales are (E, N, groups).

- uint8 weights are `(level - zero) * scale`, as vLLM lays out GPTQ and AWQ. The zero points are like the scales, but in
  4 bits packed along N. Without them the zero is the middle of the range.
- int8 weights are `level * scale`.
- With uint8 scales they are MXFP4 (OCP Microscaling Formats 1.0): an E2M1 float times `2 ** (scale - 127)`.

One program computes a BLOCK_N x BLOCK_M tile of the transposed result: as the left operand of `tl.dot`, the unpacked
weights stay in registers. They are rounded to x's dtype, but a row's only scale is applied to the sums.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.fused.moe.gate import Gate
from flag_gems.fused.moe.steps import gate_rows, permute
from flag_gems.ops.matmul.gemm import as_batch, strides_of
from flag_gems.ops.matmul.grouped import Groups, find_rows
from flag_gems.ops.matmul.tiled import precision_of
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec
MX_BLOCK = 32


class Quantised(NamedTuple):
    """One of the experts' two layers."""

    w: Spec
    scales: Spec
    zeros: Spec | None
    bias: Spec | None
    bits: int

    @property
    def depth(self) -> int:
        return self.w.shape[2] * (8 // self.bits)

    @property
    def is_mxfp4(self) -> bool:
        return self.scales.dtype is torch.uint8

    @property
    def group(self) -> int:
        """The weights that share a scale, or 0 if a row of integers has only one."""
        return self.depth // self.scales.shape[2] if self.is_mxfp4 or self.scales.shape[2] > 1 else 0

    def unpacked(self) -> Spec:
        """The shape of the weights, for checks."""
        return self.w.as_strided((*self.w.shape[:2], self.depth), (0, 0, 0))

    def features(self, x: Spec) -> dict[str, Any]:
        experts, n, _ = self.w.shape
        return dict(dtype=x.dtype, bits=self.bits, m=cdiv(x.shape[0], experts), n=n, k=self.depth)


class Routed(NamedTuple):
    """The tokens, and where their rows go: see steps.py."""

    x: Spec
    places: Spec
    ends: Spec
    weights: Spec | None  # if they apply to the input


Layers = Callable[[PlanBuilder, Routed, Quantised, Quantised, Gate], Spec]  # as `portable_layers`


class Stack(NamedTuple):
    """A kernel argument: a matrix for each expert."""

    data: Spec
    expert_stride: int | Multiple
    row_stride: int | Multiple
    col_stride: int | Multiple
    END: Constant = constant(0)  # as in `Rows`


class Sizes(NamedTuple):
    experts: Opaque
    m: Opaque
    n: int
    k: int | Multiple
    width: int  # of the result


@triton.jit
def locate(stack, expert, row, col):
    return stack.data + expert * stack.expert_stride + row * stack.row_stride + col * stack.col_stride


@triton.jit
def e2m1(nibbles):
    """The low four bits as float32, times 2 ** -14. They become a float16 with the same sign and low exponent."""
    bits = ((nibbles & 7) << 9) | ((nibbles & 8) << 12)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def e8m0(exponents):
    """2 ** (exponents - 127) as float32. The smallest is subnormal."""
    return tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _centred(levels, zero):
    """`levels - zero`. Below 2**23 an integer is the mantissa of a float, which saves a slow conversion."""
    return (levels | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 8388608.0)


@triton.jit
def unpack_zeros(packed, row, BITS: tl.constexpr):
    return (packed.to(tl.int32) >> (row % (8 // BITS) * BITS).to(tl.int32)) & (2**BITS - 1)


@triton.jit
def _dequantise(levels, scales, zeros, expert, row, group, BITS: tl.constexpr, GROUP: tl.constexpr):
    """[rows, groups, span] in float32, from levels of that shape."""
    if scales.data.dtype.element_ty == tl.uint8:
        return e2m1(levels.to(tl.int32)) * 16384.0 * e8m0(tl.load(locate(scales, expert, row, group)))
    else:
        zero = 2.0 ** (BITS - 1)
        if zeros is not None:
            zero = unpack_zeros(tl.load(locate(zeros, expert, row // (8 // BITS), group)), row, BITS).to(tl.float32)
        values = _centred(levels.to(tl.int32) + (128 if levels.dtype == tl.int8 else 0), zero)
        return values * tl.load(locate(scales, expert, row, group)).to(tl.float32) if GROUP else values


@triton.jit
def gems_weight_only_experts(
    out, x, w, scales, zeros, bias, ends, sizes,
    BITS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    SPAN: tl.constexpr = (GROUP | BLOCK_K) & -(GROUP | BLOCK_K)  # the largest number that divides both
    PER_BYTE: tl.constexpr = 8 // BITS
    N, K = sizes.n, sizes.k
    expert, first, last, part = find_rows(
        tl.program_id(0), ends, 1, tl.arange(0, LANES), sizes.experts, sizes.m, tl.cdiv(N, BLOCK_N), BLOCK_M
    )
    expert = expert.to(tl.int64)
    token = (first.to(tl.int64) + tl.arange(0, BLOCK_M))[None, :]
    col = (part.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    row = tl.minimum(col, N - 1)
    depth, byte = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
    spans = tl.arange(0, BLOCK_K // SPAN)[None, :, None] * SPAN
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, tl.where(last > 0, K, 0), BLOCK_K):
        inputs = tl.load(x + token * K + start + depth, (token < last) & (start + depth < K), 0.0)
        at = start // PER_BYTE + byte
        levels = tl.load(locate(w, expert, row, at), at < K // PER_BYTE, 0)
        if BITS == 4:
            levels = tl.join(levels & 15, levels >> 4)
        group = tl.minimum(start + spans, K - 1) // GROUP if GROUP else 0
        levels = levels.reshape(BLOCK_N, BLOCK_K // SPAN, SPAN)
        tile = _dequantise(levels, scales, zeros, expert, row[:, :, None], group, BITS, GROUP)
        sums = tl.dot(tile.to(inputs.dtype).reshape(BLOCK_N, BLOCK_K), inputs, sums, input_precision=PRECISION)
    if not GROUP:
        sums *= tl.load(locate(scales, expert, row, 0)).to(tl.float32)
    if bias is not None:
        sums += tl.load(locate(bias, expert, row, 0)).to(tl.float32)
    tl.store(out + token * N + col, sums, (token < last) & (col < N))


def _hinted(value: int) -> int | Multiple:
    return next((Multiple(value, of) for of in (32, 16) if value % of == 0), value)


def as_stack(x: Spec | None) -> Stack | None:
    if x is None:
        return None
    by_expert, by_row, by_col = map(_hinted, strides_of(x if x.ndim == 3 else x.unsqueeze(2)))
    return Stack(x, by_expert, by_row, by_col)


def shared_arguments(out: Spec, x: Spec, layer: Quantised, ends: Spec, block_m: int, block_n: int) -> tuple[int, Any]:
    """The grid, and the arguments that an architecture's own kernel takes too."""
    (m, k), n = x.shape, layer.w.shape[1]
    groups = Groups(out.as_strided((1, m, n), (0, 0, 0)), as_batch(x), layer.w, ends, False)
    scales, zeros, bias = (Opaque(as_stack(each)) for each in (layer.scales, layer.zeros, layer.bias))
    sizes = Sizes(Opaque(groups.number), Opaque(m), n, _hinted(k), out.shape[1])
    return groups.most_tiles(block_m, block_n), dict(
        out=out, scales=scales, zeros=zeros, bias=bias, ends=Opaque(ends), sizes=sizes,
        GROUP=int(layer.group), LANES=groups.lanes,
    )  # fmt: skip


def check_layer(layer: Quantised) -> None:
    w, scales, zeros, _, bits = layer
    valid(scales.ndim == 3 and scales.shape[:2] == w.shape[:2], "the scales must be (E, N) or (E, N, groups)")
    (experts, n, count), k = scales.shape, layer.depth
    if layer.is_mxfp4:
        valid(bits == 4 and k == MX_BLOCK * count and zeros is None, "MXFP4 has a scale for every 32 weights")
    else:
        valid(scales.dtype in FLOATS and count and k % count == 0, "the scales must be floats, for groups of one size")
    is_signed = w.dtype is torch.int8 and bits == 8 and zeros is None
    valid(w.dtype is torch.uint8 or is_signed, "the weights must be uint8, or int8 without zero points")
    fits = zeros is None or (zeros.shape == (experts, cdiv(n, 8 // bits), count) and zeros.dtype is torch.uint8)
    valid(fits, "the zero points must be uint8, one for each scale, and packed along N in 4 bits")
    supported(layer.group % 16 == 0, "a group's size is not a multiple of 16")


def _multiply(p: PlanBuilder, x: Spec, layer: Quantised, ends: Spec) -> Spec:
    features, out = layer.features(x), p.empty((x.shape[0], layer.w.shape[1]), x.dtype)
    block_m = 16 if features["m"] <= 16 else 64 if features["m"] <= 64 else 128
    default = dict(BLOCK_M=block_m, BLOCK_N=64, BLOCK_K=256 // x.itemsize, num_warps=4, num_stages=3)
    config = p.config("weight_only_experts", default, **features)
    grid, arguments = shared_arguments(out, x, layer, ends, config["BLOCK_M"], config["BLOCK_N"])
    p.launch(
        gems_weight_only_experts, grid, x=x, w=as_stack(layer.w), BITS=layer.bits,
        PRECISION=precision_of(p, x.dtype) if x.dtype is torch.float32 else None, **arguments, **config,
    )  # fmt: skip
    return out


def portable_layers(p: PlanBuilder, routed: Routed, first: Quantised, second: Quantised, gate: Gate) -> Spec:
    """The experts' results, in the sorted order."""
    gate_up = _multiply(p, permute(p, routed.x, routed.places, routed.weights), first, routed.ends)
    return _multiply(p, gate_rows(p, gate_up, gate), second, routed.ends)
