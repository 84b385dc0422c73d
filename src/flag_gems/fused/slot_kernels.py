"""The fused ops that an `OpSlot` can bind, each under the name `"triton"`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flag_gems.fused.activation.gated import gelu_and_mul, silu_and_mul
from flag_gems.fused.conv1d.causal import causal_conv1d_fn, causal_conv1d_update
from flag_gems.fused.loss.cross_entropy import cross_entropy_loss
from flag_gems.fused.loss.linear_cross_entropy import fused_linear_cross_entropy
from flag_gems.fused.mla import flash_mla, mqa_logits
from flag_gems.fused.mla.attention import latent_attention
from flag_gems.fused.mla.indexer import indexer_logits
from flag_gems.fused.moe.experts import moe_experts
from flag_gems.fused.normalization.gated import gated_rms_norm
from flag_gems.fused.normalization.norm import model_rms_norm
from flag_gems.fused.recurrence import delta_rule, mamba2
from flag_gems.fused.rope.rope import model_rotary_pos_emb
from flag_gems.ops.attention.functional import scaled_dot_product_attention
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation


def _rms_norm(style: str) -> Callable[..., Any]:
    def rms_norm(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None) -> Any:
        return model_rms_norm(x, weight, eps, style, residual)

    return rms_norm


_KERNELS: dict[tuple[str, str], Callable[..., Any]] = {
    ("rms_norm", "standard"): _rms_norm("llama"),
    ("rms_norm", "gemma"): _rms_norm("gemma"),
    ("rotary_pos_emb", "standard"): model_rotary_pos_emb,
    ("attention", "standard"): scaled_dot_product_attention,
    ("swiglu", "standard"): silu_and_mul,
    ("geglu", "standard"): gelu_and_mul,
    ("moe_experts", "standard"): moe_experts,
    ("rms_norm_gated", "standard"): gated_rms_norm,
    ("causal_conv1d", "standard"): causal_conv1d_fn,
    ("causal_conv1d_update", "standard"): causal_conv1d_update,
    ("chunk_gated_delta_rule", "standard"): delta_rule.chunk_in_fla_order,
    ("fused_recurrent_gated_delta_rule", "standard"): delta_rule.fused_recurrent_gated_delta_rule,
    ("chunk_kda", "standard"): delta_rule.chunk_kda,
    ("fused_recurrent_kda", "standard"): delta_rule.fused_recurrent_kda,
    ("mamba_chunk_scan_combined", "standard"): mamba2.mamba_chunk_scan_combined,
    ("selective_state_update", "standard"): mamba2.selective_state_update,
    ("latent_attention", "standard"): latent_attention,
    ("flash_mla", "standard"): flash_mla.flash_mla,
    ("flash_mla_with_kvcache", "standard"): flash_mla.flash_mla_with_kvcache,
    ("flash_mla_sparse_fwd", "standard"): flash_mla.flash_mla_sparse_fwd,
    ("indexer_logits", "standard"): indexer_logits,
    ("fp8_mqa_logits", "standard"): mqa_logits.fp8_mqa_logits,
    ("cross_entropy_loss", "standard"): cross_entropy_loss,
    ("cross_entropy_loss", "linear"): fused_linear_cross_entropy,
}

for (_op, _variant), _kernel in _KERNELS.items():
    REGISTRY.add(_op, _variant, Implementation("triton", _kernel))
