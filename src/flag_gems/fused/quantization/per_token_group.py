"""Per-token-group quantisation to fp8 or int8: scale = max(|x|) / largest, out = x / scale.

A group is a run of neighbouring elements in the last dim. One program quantises ROWS groups.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import maths
from flag_gems.engines.layout import cdiv, next_power_of_2, strides_in_order
from flag_gems.fused.binding import forward_only
from flag_gems.fused.quantization import reference
from flag_gems.fused.quantization.formats import LARGEST, platform_fp8
from flag_gems.fused.rows import as_rows, one_each, row_start, tile, writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Number, TensorSpec

Spec = TensorSpec

_LONGEST_GROUP = 65536
_DECLARATION: dict[str, Any] = dict(name="per_token_group_quant_fp8", dtypes=FLOATS, opinfos=[])


@triton.jit
def quantise(x, scale, LARGEST: tl.constexpr):
    """`x / scale`, saturated and ready to be stored in the type whose largest value is given."""
    x = maths.divide(x.to(tl.float32), tl.broadcast_to(scale.to(tl.float32), x.shape))
    x = maths.maximum(maths.minimum(x, tl.full(x.shape, LARGEST, x.dtype)), tl.full(x.shape, -LARGEST, x.dtype))
    return maths.libdevice.rint(x) if LARGEST == 127.0 else x


@triton.jit(do_not_specialize=["groups"])
def gems_quantise_groups(
    out, scales, x, eps, groups, size,
    LARGEST: tl.constexpr, POWERS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    group, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    mask = (group < groups)[:, None] & (col < size)[None, :]
    values = tl.load(tile(x, group, col), mask, 0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(values), 1), tl.cast(eps, tl.float32))
    scale = maths.divide(peak, tl.full(peak.shape, LARGEST, tl.float32))
    if POWERS:  # any bit of the fraction carries into the exponent
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(row_start(scales, group), scale, group < groups)
    tl.store(tile(out, group, col), quantise(values, scale[:, None], LARGEST), mask)


def _scale_order(ndim: int, column_major: bool) -> list[int]:
    """The order of the scales' dims in memory, outermost first."""
    return [*range(ndim - 2), ndim - 1, ndim - 2] if column_major and ndim > 1 else list(range(ndim))


def _scales_shape(x: Spec, size: int, dtype: torch.dtype) -> tuple[int, ...]:
    valid(dtype in LARGEST, "the dtype must be float8_e4m3fn, float8_e4m3fnuz, float8_e5m2 or int8")
    valid(x.ndim and size > 0 and x.shape[-1] % size == 0, "the group size must divide the last dim")
    return (*x.shape[:-1], x.shape[-1] // size)


def _launch(p: PlanBuilder, out: Spec, scales: Spec, x: Spec, size: int, eps: Number | float, powers: bool) -> None:
    supported(size <= _LONGEST_GROUP, "the groups are too long")
    shape, dtype = scales.shape, out.dtype
    target, source = (
        as_rows(each.as_strided((*shape, size), (*each.strides[:-1], each.strides[-1] * size, each.strides[-1])))
        for each in (out, x)
    )
    block = next_power_of_2(size)
    config = p.config("quantise_groups", dict(TILE=2048, PER_THREAD=16), size=size, dtype=x.dtype)
    height = min(max(config["TILE"] // block, 1), 128)
    p.launch(
        gems_quantise_groups, cdiv(scales.numel, height),
        out=target, scales=one_each(scales), x=source, eps=eps, groups=scales.numel, size=size,
        LARGEST=LARGEST[dtype], POWERS=powers, ROWS=height, BLOCK=block,
        num_warps=cdiv(min(height * block // config["PER_THREAD"], 1024), p.hardware.warp_size),
    )  # fmt: skip


@op(
    "flag_gems::quantise_groups(Tensor x, int size, float eps, ScalarType dtype, bool column_major, bool powers)"
    " -> (Tensor, Tensor)",
    reference=reference.quantise_groups,
    **_DECLARATION,
)
def plan_quantise(
    p: PlanBuilder, x: Spec, size: int, eps: Number | float, dtype: torch.dtype, column_major: bool, powers: bool
) -> tuple[Spec, Spec]:
    shape, out = _scales_shape(x, size, dtype), p.empty(x.shape, dtype)
    scales = p.empty(shape, torch.float32, strides_in_order(shape, _scale_order(x.ndim, column_major)[::-1]))
    _launch(p, out, scales, x, size, eps, powers)
    return out, scales


@op(
    "flag_gems::quantise_groups_into(Tensor x, int size, float eps, bool powers, Tensor(a!) result, Tensor(b!) scales)"
    " -> ()",
    reference=reference.quantise_groups_into,
    **_DECLARATION,
)
def plan_into(p: PlanBuilder, x: Spec, size: int, eps: Number, powers: bool, result: Spec, scales: Spec) -> None:
    valid(result.shape == x.shape, "the output must have the input's shape")
    is_right = scales.shape == _scales_shape(x, size, result.dtype) and scales.dtype is torch.float32
    valid(is_right, "the scales must be float32, one for each group")
    writes(p, result, scales)
    _launch(p, result, scales, x, size, eps, powers)


def _fake(x: Tensor, size: int, eps: float, dtype: torch.dtype, column_major: bool, powers: bool) -> Any:
    shape, order = (*x.shape[:-1], x.shape[-1] // size), _scale_order(x.ndim, column_major)
    return x.new_empty(x.shape, dtype=dtype), torch.empty_permuted(shape, order, dtype=torch.float32, device=x.device)


_quantise_groups = forward_only("quantise_groups", _fake)
quantise_groups_into = forward_only("quantise_groups_into")


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    scale_ue8m0: bool = False,
) -> tuple[Tensor, Tensor]:
    """`x` in `dtype`, and float32 scales: each group's largest magnitude over the dtype's.

    The default is float8_e4m3fn, or float8_e4m3fnuz on gfx94x. `scale_ue8m0` rounds the scales up to powers of two.
    """
    return _quantise_groups(x, group_size, eps, dtype or platform_fp8(), column_major_scales, scale_ue8m0)


def act_quant_triton(x: Tensor, block_size: int = 128, scale_fmt: str | None = None) -> tuple[Tensor, Tensor]:
    """`per_token_group_quant_fp8` with an `eps` of 1e-4. Any `scale_fmt` gives powers of two."""
    return per_token_group_quant_fp8(x, block_size, 1e-4, scale_ue8m0=scale_fmt is not None)
