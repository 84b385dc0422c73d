"""Ops that aten lacks. They live in `torch.ops.flag_gems`, and need no `enable()`. The public API is `__all__`."""

from __future__ import annotations

import importlib
from typing import Any

from flag_gems.runtime.dispatch.left_out import no_such_name

_PUBLIC = {
    "moe.sort": ("moe_align_block_size", "moe_align_block_size_triton"),
    "moe.experts": ("moe_experts", "moe_sum"),
    "moe.mxfp4": ("mxfp4_experts",),
    "activation.gated": (
        *("silu_and_mul", "silu_and_mul_out", "silu_and_mul_with_clamp", "silu_and_mul_with_clamp_out", "gelu_and_mul"),
        *("swiglu", "geglu", "reglu", "dswiglu", "dgeglu", "dreglu"),
    ),
    "kv_cache.write": ("concat_and_cache_mla", "reshape_and_cache", "reshape_and_cache_flash"),
    "loss.linear_cross_entropy": ("fused_linear_cross_entropy",),
    "loss.log_probs": ("fused_linear_log_probs",),
    "loss.dpo": ("fused_linear_dpo_loss",),
    "loss.divergence": ("fused_linear_divergence",),
    "loss.cross_entropy": ("cross_entropy_loss",),
    "normalization.norm": ("add_rms_norm", "fused_add_rms_norm", "model_rms_norm", "skip_layer_norm"),
    "normalization.gated": ("gated_rms_norm",),
    "conv1d.causal": ("causal_conv1d_fn", "causal_conv1d_update"),
    "recurrence.delta_rule": (
        *("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
        *("chunk_kda", "fused_recurrent_kda"),
    ),
    "recurrence.mamba2": ("mamba_chunk_scan_combined", "selective_state_update"),
    "mla.attention": ("latent_attention",),
    "mla.indexer": ("indexer_logits",),
    "mla.flash_mla": (
        *("flash_mla", "flash_mla_with_kvcache", "flash_mla_sparse_fwd", "triton_sparse_mla_fwd_interface"),
        *("get_mla_metadata", "FlashMLASchedMeta"),
    ),
    "mla.mqa_logits": (
        *("fp8_mqa_logits", "fp8_paged_mqa_logits", "fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits"),
        *("bf16_paged_mqa_logits", "get_paged_mqa_logits_metadata", "bucket_sort_topk"),
        *("indexer_k_quant_and_cache", "cp_gather_indexer_k_quant_cache"),
    ),
    "sampling.penalties": ("apply_repetition_penalties",),
    "quantization.per_token_group": ("act_quant_triton", "per_token_group_quant_fp8"),
    "rope.rope": ("apply_rotary_pos_emb", "model_rotary_pos_emb"),
    "rope.mrope": ("mrope",),
    "moe.topk": ("grouped_topk", "topk_softmax"),
    "quantization.scaled_mm": ("cutlass_scaled_mm", "fp8_matmul", "w8a8_block_fp8_matmul"),
    "moe.softplus_router": ("topk_softplus_sqrt",),
    "matmul.bias_activation": ("matmul_bias_activation",),
    "softmax.scaled": ("scaled_softmax_forward", "scaled_softmax_backward"),
    "hadamard.transform": ("hadamard_transform",),
    "sequences.packing": ("pack_seq_triton", "unpack_seq_triton"),
    "sequences.top_k": ("top_k_per_row_decode", "top_k_per_row_prefill"),
    "mhc.connections": ("hc_head_fused_kernel", "mhc_post", "mhc_pre"),
    "mhc.sinkhorn": ("mhc_bwd", "sinkhorn_forward"),
    "moe.fused_experts": ("fused_experts_impl", "inplace_fused_experts", "outplace_fused_experts"),
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in ("instance_norm", "outer", "weight_norm"):  # aten ops that FlagGems keeps here
        return getattr(importlib.import_module("flag_gems.ops"), name)
    if name not in _MODULES:
        raise no_such_name(__name__, name)
    from flag_gems.runtime.dispatch.slots import load_kernels

    load_kernels()
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value
