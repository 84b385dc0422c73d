"""On Hopper these ops keep their generic planners, for stock's checks, and get Hopper's GEMM kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from flag_gems.ops.conv import convolution
from flag_gems.ops.matmul import grouped, mm, quantized, vectors, weight_only
from flag_gems.runtime.declare import DECLARED, override
from flag_gems.vendors.nvidia.hopper.ops.matmul.dispatch import plan_gemm
from flag_gems.vendors.nvidia.hopper.ops.matmul.grouped import plan_groups
from flag_gems.vendors.nvidia.hopper.ops.matmul.skinny import choose_skinny

# A key stands for all the overloads that are declared with it, such as the in-place and `out=` ones.
PLANNERS: dict[str, Callable[..., object]] = {
    "mm": partial(mm.mm, plan_gemm=plan_gemm),
    "bmm": partial(mm.bmm, plan_gemm=plan_gemm),
    "addmm": partial(mm.addmm, plan_gemm=plan_gemm),
    "addmm.dtype": partial(mm.addmm_dtype, plan_gemm=plan_gemm),
    "_addmm_activation": partial(mm.addmm_activation, plan_gemm=plan_gemm),
    "baddbmm": partial(mm.baddbmm, plan_gemm=plan_gemm),
    "baddbmm.dtype": partial(mm.baddbmm_dtype, plan_gemm=plan_gemm),
    "mv": partial(vectors.mv, plan_gemm=plan_gemm),
    "addmv": partial(vectors.addmv, plan_gemm=plan_gemm),
    "dot": partial(vectors.dot, plan_gemm=plan_gemm),
    "vdot": partial(vectors.dot, plan_gemm=plan_gemm),
    "_int_mm": partial(quantized.int_mm, plan_gemm=plan_gemm),
    "_scaled_mm": partial(quantized.scaled_mm, plan_gemm=plan_gemm),
    "_weight_int8pack_mm": partial(weight_only.weight_int8pack_mm, choose=choose_skinny, plan_gemm=plan_gemm),
    "_weight_int4pack_mm": partial(weight_only.weight_int4pack_mm, choose=choose_skinny, plan_gemm=plan_gemm),
    "_grouped_mm": partial(grouped.grouped_mm, plan_gemm=plan_gemm, plan_groups=plan_groups),
    "convolution": partial(convolution.convolution, plan_gemm=plan_gemm),  # a 1x1 convolution is a GEMM
    "convolution_backward": partial(convolution.convolution_backward, plan_gemm=plan_gemm),
}

for _key, _planner in PLANNERS.items():
    override(*DECLARED[_key].keys, vendor="nvidia", arch="hopper")(_planner)
