"""An MoE layer's experts as vLLM calls them: without gradients, and with quantised weights, biases and sharding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.elementwise import map_elements
from flag_gems.fused.binding import forward_only
from flag_gems.fused.moe import experts, reference, steps
from flag_gems.fused.moe.gate import GPT_OSS, SCHEMA, Gate, gate_of
from flag_gems.fused.moe.weight_only import Layers, Quantised, Routed, check_layer, portable_layers
from flag_gems.fused.quantization.formats import LARGEST, QUANTISED
from flag_gems.fused.quantization.per_token_group import plan_quantise, quantise
from flag_gems.fused.quantization.scaled_mm import Scaled, multiply_scaled
from flag_gems.ops.matmul.gemm import as_batch
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec
# What `outplace_fused_experts` takes by position, after its five tensors.
_OPTIONS = """
    activation apply_router_weight_on_input use_fp8_w8a8 use_int8_w8a8 use_int8_w8a16 use_int4_w4a16 per_channel_quant
    global_num_experts w1_scale w2_scale a1_scale a2_scale block_shape w1_bias w2_bias
""".split()


def _quantised(p: PlanBuilder, x: Spec, dtype: torch.dtype, span: int, fixed_scale: Spec | None) -> Scaled:
    if fixed_scale is None:
        values, scales = plan_quantise(p, x, span or x.shape[1], 1e-10, dtype, False, False)
        return Scaled(as_batch(values), as_batch(scales), (1, span))
    valid(fixed_scale.numel == 1, "a given scale of the activations must be one number")
    values, scale = p.empty(x.shape, dtype), fixed_scale.as_strided((), ())
    map_elements(p, quantise, [values], [x, scale, constant(LARGEST[dtype])], label="quantise")
    return Scaled(as_batch(values), as_batch(scale), (1, span))


def _layer(
    p: PlanBuilder, x: Spec, w: Spec, ends: Spec, extras: Sequence[Spec | None], quantises: bool, block: tuple[int, ...]
) -> Spec:
    w_scale, x_scale, bias = extras
    if w_scale is None and bias is None:
        return steps.grouped_gemm(p, x, w.transpose(1, 2), ends)
    while w_scale and w_scale.ndim < 3:
        w_scale = w_scale.unsqueeze(w_scale.ndim)
    out = p.empty((x.shape[0], w.shape[1]), x.dtype)
    left = _quantised(p, x, w.dtype, block[1], x_scale) if quantises else Scaled(as_batch(x))
    multiply_scaled(p, out, left, Scaled(w, w_scale, block), bias, ends)
    return out


@op(
    f"flag_gems::served_experts({steps.OPERANDS}, bool weighs_input, Tensor? local_ids, bool quantises, int[] block,"
    " Tensor? w1_scale, Tensor? a1_scale, Tensor? w1_bias, Tensor? w2_scale, Tensor? a2_scale, Tensor? w2_bias,"
    f" {SCHEMA}) -> Tensor",
    reference=reference.served_experts,
    name="fused_experts_impl",
    dtypes=steps.DTYPES,
    checks_own_dtypes=True,
    opinfos=[],
)
def plan(
    p: PlanBuilder, x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec, weighs_input: bool, local_ids: Spec | None,
    quantises: bool, block: tuple[int, ...], *extras: Any,
) -> Spec:  # fmt: skip
    valid(len(block) == 2, "block_shape must be two numbers")
    for w, w_scale in ((w1, extras[0]), (w2, extras[3])):
        valid((w_scale is not None) == (w.dtype in QUANTISED), "8-bit weights, and only those, need scales")
        valid(w.dtype in QUANTISED or (w.dtype is x.dtype and not quantises), "the weights have the wrong dtype")
    gate = gate_of(extras[6:])
    steps.check_experts(x, w1, w2, weights, ids, gate)
    places, ends = steps.sort_by_expert(p, ids, w1.shape[0], local_ids)
    rows = steps.permute(p, x, places, weights if weighs_input else None)
    hidden = steps.gate_rows(p, _layer(p, rows, w1, ends, extras[:3], quantises, block), gate)
    y = _layer(p, hidden, w2, ends, extras[3:6], quantises, block)
    return steps.unpermute(p, y, places, None if weighs_input else weights)


@op(
    f"flag_gems::weight_only_experts({steps.OPERANDS}, bool weighs_input, Tensor? local_ids, Tensor w1_scale,"
    f" Tensor? w1_zeros, Tensor? w1_bias, Tensor w2_scale, Tensor? w2_zeros, Tensor? w2_bias, {SCHEMA}) -> Tensor",
    reference=reference.weight_only_experts,
    name="weight_only_experts",
    dtypes=steps.DTYPES,
    checks_own_dtypes=True,
    opinfos=[],
)
def plan_weight_only(
    p: PlanBuilder, x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec, weighs_input: bool, local_ids: Spec | None,
    w1_scale: Spec, w1_zeros: Spec | None, w1_bias: Spec | None, w2_scale: Spec, w2_zeros: Spec | None,
    w2_bias: Spec | None, *options: Any, layers: Layers = portable_layers,
) -> Spec:  # fmt: skip
    valid(w1.ndim == w2.ndim == 3, "the weights must be 3-d")
    gate, bits = gate_of(options), 8 if w1.shape[2:] == x.shape[1:] else 4
    first, second = Quantised(w1, w1_scale, w1_zeros, w1_bias, bits), Quantised(w2, w2_scale, w2_zeros, w2_bias, bits)
    steps.check_experts(x, first.unpacked(), second.unpacked(), weights, ids, gate, w1_bias, w2_bias)
    check_layer(first)
    check_layer(second)
    places, ends = steps.sort_by_expert(p, ids, w1.shape[0], local_ids)
    y = layers(p, Routed(x, places, ends, weights if weighs_input else None), first, second, gate)
    return steps.unpermute(p, y, places, None if weighs_input else weights)


_served_experts = forward_only("served_experts", lambda x, *rest: x.new_empty(x.shape))
weight_only_experts = forward_only("weight_only_experts", lambda x, *rest: x.new_empty(x.shape))


def _by_group(w: Tensor, scales: Tensor | None, zeros: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points for each expert or each channel are those of one group."""
    if scales is None:
        raise ValueError(f"{w.dtype} weights need scales")
    scales = scales.view(*scales.shape, *[1] * (3 - scales.ndim))
    return scales.expand(*w.shape[:2], -1), None if zeros is None else torch.atleast_3d(zeros)


def _has_whole_groups(w: Tensor, scales: Tensor | None, block: tuple[int, int]) -> bool:
    """Whether the scales of signed weights are for a channel, or for equal parts of it that the kernel can take."""
    if scales is None or block[0] != 1:
        return False
    groups = scales.shape[2] if scales.ndim == 3 else 1
    return groups == 1 if not block[1] else block[1] % 16 == 0 and groups * block[1] == w.shape[-1]


def fused_experts_impl(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, inplace: bool = False,
    activation: str = "silu", apply_router_weight_on_input: bool = False, use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False, use_int8_w8a16: bool = False, use_int4_w4a16: bool = False, ocp_mx_scheme: Any = None,
    per_channel_quant: bool = False, global_num_experts: int = -1, expert_map: Tensor | None = None,
    w1_scale: Tensor | None = None, w2_scale: Tensor | None = None, w1_zp: Any = None, w2_zp: Any = None,
    a1_scale: Tensor | None = None, a2_scale: Tensor | None = None, block_shape: Sequence[int] | None = None,
    w1_bias: Tensor | None = None, w2_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`moe_experts` with vLLM's options. Weight scales are (E,), (E, N) or with `block_shape` (E, N / bn, K / bk).

    Under `*_w8a8` the activations get a scale for each token, or for each block of it, unless one is given. Under
    `*a16`, int8 weights are signed, one to a byte. uint8 ones are GPTQ's and AWQ's, with zero points, and under
    `use_int4_w4a16` two to a byte, as are MXFP4's: see weight_only.py. `expert_map` gives each expert's index in w1
    and w2, or -1. The activation "swigluoai" is gpt-oss's, with gate and up interleaved.
    """
    is_mxfp4 = ocp_mx_scheme == "w_mxfp4"
    is_packed = use_int4_w4a16 or is_mxfp4
    is_unsigned = w1.dtype is torch.uint8 and (use_int8_w8a16 or is_packed)
    if ocp_mx_scheme is not None and not is_mxfp4:
        raise NotImplementedError(f"the only ocp_mx_scheme with a kernel is 'w_mxfp4', not {ocp_mx_scheme!r}")
    if not is_unsigned and (w1_zp is not None or w2_zp is not None):
        raise NotImplementedError("flag_gems has no kernel for zero points of signed weights")
    if any(is_mxfp4 != (each is not None and each.dtype is torch.uint8) for each in (w1_scale, w2_scale)):
        raise ValueError("uint8 scales and ocp_mx_scheme='w_mxfp4' go together")
    if not is_unsigned and (use_int8_w8a8 or use_int8_w8a16 or use_int4_w4a16) != (w1.dtype is torch.int8):
        raise ValueError(f"int8 weights and the use_int* options go together, but w1 is {w1.dtype}")
    gate = GPT_OSS if activation == "swigluoai" else Gate(activation)
    operands = (hidden_states, w1, w2, topk_weights, topk_ids, apply_router_weight_on_input, expert_map)
    quantises = use_fp8_w8a8 or use_int8_w8a8
    block = (1, 0) if block_shape is None else (block_shape[0] or 1, block_shape[1])
    if is_unsigned and (w1.shape[-1] * (2 if is_packed else 1) != hidden_states.shape[-1] or quantises):
        raise ValueError("uint8 weights are two to a byte in 4 bits, and one under use_int8_w8a16")
    is_signed = w1.dtype is w2.dtype is torch.int8 and w1.shape[-1] == hidden_states.shape[-1] and not quantises
    if is_unsigned or (is_signed and _has_whole_groups(w1, w1_scale, block) and _has_whole_groups(w2, w2_scale, block)):
        layers = (*_by_group(w1, w1_scale, w1_zp), w1_bias, *_by_group(w2, w2_scale, w2_zp), w2_bias)
        out = weight_only_experts(*operands, *layers, *gate)
    elif (
        quantises or apply_router_weight_on_input or any(each is not None for each in (expert_map, w1_scale, w2_scale))
    ):
        extras = (w1_scale, a1_scale, w1_bias, w2_scale, a2_scale, w2_bias)
        out = _served_experts(*operands, quantises, block, *extras, *gate)
    else:
        out = experts.run_experts(*operands[:5], w1_bias, w2_bias, False, gate)
    return hidden_states.copy_(out) if inplace else out


def outplace_fused_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`fused_experts_impl` without `inplace`, `ocp_mx_scheme`, `expert_map` and the zero points among its arguments."""
    if len(args) > len(_OPTIONS):
        raise TypeError(f"expected at most {5 + len(_OPTIONS)} arguments, but got {5 + len(args)}")
    return fused_experts_impl(hidden_states, w1, w2, topk_weights, topk_ids, **dict(zip(_OPTIONS, args)), **kwargs)


def inplace_fused_experts(hidden_states: Tensor, *args: Any, **kwargs: Any) -> None:
    """`outplace_fused_experts`, written over the hidden states."""
    hidden_states.copy_(outplace_fused_experts(hidden_states, *args, **kwargs))
