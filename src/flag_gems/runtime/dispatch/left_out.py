"""FlagGems' names that this library leaves out, and what to use in their place."""

from __future__ import annotations

_BY_ADVICE = {
    "the op without the last underscore, and `copy_`": """
        amin_ expand_ special_erfinv_ special_shifted_chebyshev_polynomial_u_""",
    "`scaled_dot_product_attention`, which has a gradient": """
        ScaleDotProductAttention scaled_dot_product_attention_forward scaled_dot_product_attention_backward
        _scaled_dot_product_fused_attention_overrideable""",
    "`flash_attn_varlen_func`, which needs no scheduler metadata": "flash_attn_varlen_opt_func get_scheduler_metadata",
    "`rms_norm`, which has a gradient": """
        _fused_rms_norm_forward rms_norm_forward te_rmsnorm_fwd te_rmsnorm_bwd fused_q_kv_rmsnorm""",
    "`nll_loss_nd`, which has a gradient": "nll_loss_nd_forward nll_loss_nd_backward",
    "`cumsum`, divided by the sum": "normed_cumsum",
    "`_convert_weight_to_int4pack` and `_weight_int4pack_mm`, which PyTorch has on CUDA": """
        _dyn_quant_pack_4bit_weight _weight_int4pack_mm_with_scales_and_zeros""",
    "`addmm`": "matmuladd",
    "`mhc_pre`, which also projects and merges the streams": "hc_split_sinkhorn",
    "`add`, with the beams' scores as a column": "beam_search_score beam_search_score_",
    "`mm`, with `out_dtype=torch.float32`": "router_gemm",
    "`index_select`, and multiply by the scales": "gather_block_quantized",
    "the dtype that `per_token_group_quant_fp8` returns": "SUPPORTED_FP8_DTYPE",
    "`hadamard_transform`, which pads to a power of two. FlagGems' matrices for these sizes are not orthogonal": """
        hadamard_transform_12N hadamard_transform_20N hadamard_transform_28N hadamard_transform_40N""",
    "`fused_experts_impl`": """
        dispatch_fused_moe_kernel invoke_fused_moe_triton_kernel fp8_fp4_mega_moe fp8_fp4_mega_moe_torch_ref
        stage_deepseek_v4_mega_moe_inputs""",
    "`flag_gems.verify`, which compares a fused op with its reference": "hc_head_fused_kernel_ref mhc_bwd_ref",
    "`chunk_gated_delta_rule`": "chunk_gated_delta_rule_fwd",
    "`fused_recurrent_gated_delta_rule`": "fused_recurrent_gated_delta_rule_fwd",
    "the kernels that come with the model or its serving engine: this one serves a single model family": """
        combine_topk_swa_indices compute_global_topk_indices_and_lens dequantize_and_gather_k_cache
        fused_deepseek_v4_qnorm_rope_kv_rope_insert fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
        fused_indexer_q_rope_quant fused_inv_rope_fp8_quant rwkv_ka_fusion rwkv_mm_sparsity sparse_attn_triton""",
    "the direct calls, such as `flag_gems.relu`": "experimental_ops",
    "`all_registered_ops()` and `all_registered_keys()`": "_FULL_CONFIG FULL_CONFIG_BY_FUNC current_work_registrar",
    "`flag-gems info`: there is no C extension to switch on": "config",
}
ADVICE = {name: advice for advice, names in _BY_ADVICE.items() for name in names.split()}


def no_such_name(module: str, name: str) -> AttributeError:
    why = f". FlagGems has it, and this library leaves it out. Use {ADVICE[name]}" if name in ADVICE else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{why}")
