"""`_weight_int8pack_mm` and `_weight_int4pack_mm`: float activations times quantised weights."""

from __future__ import annotations

import torch
from torch import Tensor

from flag_gems.ops.matmul.gemm import PlanGemm
from flag_gems.ops.matmul.portable import plan_portable
from flag_gems.ops.matmul.skinny.dequantise import plan_dequantised
from flag_gems.ops.matmul.skinny.formats import Weight
from flag_gems.ops.matmul.skinny.plan import MOST_ROWS, Choose, Skinny, choose_portable, plan_skinny
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import STOCK_IS_FASTER, PlanBuilder
from flag_gems.runtime.planning.dtypes import HALVES
from flag_gems.runtime.planning.operands import TensorSpec

Spec = TensorSpec
GROUPS = (32, 64, 128, 256)
STRIDED = "an operand with gaps in its rows"


def checked_weight(x: Spec, values: Spec, scales: Spec | None, bias: Spec | None = None) -> Weight:
    """A weight in one of the skinny matmul's formats, for `x` [M, K]."""
    weight, k = Weight(values, scales, bias), x.shape[1]
    valid(values.ndim in (2, 4), "a weight must be 2-d, or 4-d if it is int4")
    if weight.is_int4:
        is_packed = values.dtype is torch.int32 and values.shape[2] == 32 and weight.words in (1, 2, 4)
        valid(is_packed, "an int4 weight must come from _convert_weight_to_int4pack")
        supported(values.is_contiguous(), STRIDED)
        valid(values.shape[1] * 32 * weight.words == k, "the shapes cannot be multiplied")
        shapes = [(k // group, weight.rows, 2) for group in GROUPS if not k % group]
        valid(scales and scales.shape in shapes, "int4 scales must be [K / group, N, 2], for a group of 32 to 256")
        valid(scales and x.dtype is scales.dtype is torch.bfloat16, "int4 needs bfloat16 activations and scales")
        supported(scales and scales.aligned, "the scales are not aligned")
    else:
        valid(values.shape[1] == k, "the shapes cannot be multiplied")
        valid(values.dtype is (torch.int8 if scales else x.dtype), "a weight must have x's dtype, or be scaled int8")
        valid(scales is None or scales.shape == (weight.rows,), "int8 scales must be [N]")
        supported(values.strides[1] == 1, STRIDED)
    valid(bias is None or bias.shape == (weight.rows,), "a bias must be [N]")
    supported(all(each.is_contiguous() for each in (scales, bias) if each), STRIDED)
    supported(k and weight.rows, "an empty weight")
    return weight


def _multiply(p: PlanBuilder, x: Spec, weight: Weight, choose: Choose, plan_gemm: PlanGemm) -> Spec:
    m = x.shape[0]
    supported(m, "no rows")
    supported(x.strides[1] == 1, STRIDED)
    if weight.is_int4 and m > MOST_ROWS and x.numel * weight.rows < 2**26:  # stock's one launch beats our two
        p.prefer_stock(STOCK_IS_FASTER)
    out = p.output((m, weight.rows), x.dtype)
    if m > 2 * MOST_ROWS:
        plan_dequantised(p, out, x, weight, plan_gemm)
        return out
    for first in range(0, m, MOST_ROWS):
        count = min(MOST_ROWS, m - first)
        rows = x.narrow(0, first, count)
        plan_skinny(p, Skinny(out.narrow(0, first, count), rows, [weight]), choose(p, rows, [weight]))
    return out


@op("_weight_int8pack_mm", dtypes=(*HALVES, torch.float32), opinfos=[], declines=STRIDED)
def weight_int8pack_mm(
    p: PlanBuilder, x: Spec, values: Spec, scales: Spec,
    *, choose: Choose = choose_portable, plan_gemm: PlanGemm = plan_portable,
) -> Spec:  # fmt: skip
    valid(x.ndim == values.ndim == 2, "the operands must be 2-d")
    return _multiply(p, x, checked_weight(x, values, scales), choose, plan_gemm)


@op("_weight_int4pack_mm", dtypes=[torch.bfloat16], opinfos=[], declines="ROCm's packing")
def weight_int4pack_mm(
    p: PlanBuilder, x: Spec, words: Spec, group: int, scales: Spec,
    *, choose: Choose = choose_portable, plan_gemm: PlanGemm = plan_portable,
) -> Spec:  # fmt: skip
    supported(p.stock.packs_int4_for_mma, "stock packs int4 weights in another layout")
    valid(x.ndim == 2 and words.ndim == 4 and x.is_contiguous(), "x must be a contiguous matrix, and the weight 4-d")
    valid(scales.ndim == 3 and scales.shape[0] * group == x.shape[1], "the scales do not fit the group size")
    return _multiply(p, x, checked_weight(x, words, scales), choose, plan_gemm)


def dequantise_int4(words: Tensor, scales: Tensor) -> Tensor:
    """The weight [N, K] in plain PyTorch, in the dtype of `scales`."""
    tiles, chunks, _, count = words.shape
    shifts = torch.arange(0, 32, 4, device=words.device, dtype=words.dtype)
    nibbles = (words[..., None] >> shifts & 15).view(tiles, chunks, 8, 4, count, 2, 4)
    q = nibbles.permute(0, 2, 1, 4, 6, 3, 5).reshape(tiles * 8, len(scales), -1)
    scale, zero = scales.to(torch.promote_types(scales.dtype, torch.float32)).permute(2, 1, 0)[..., None]
    return ((q - 8) * scale + zero).flatten(1).to(scales.dtype)
