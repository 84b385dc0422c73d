"""vLLM's layers and its attention function, in terms of our kernels. Parameters have vLLM's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flag_gems import fused
from flag_gems.ops.attention import functional
from flag_gems.patches import vllm_ops
from flag_gems.patches.targets import FunctionPatch
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import Unsupported, supported
from flag_gems.runtime.dispatch.external import needs_grad
from flag_gems.runtime.planning.dtypes import HALVES


def _read(layer: Any, *names: str) -> list[Any]:
    try:
        return [getattr(layer, name) for name in names]
    except AttributeError:
        raise Unsupported(f"the layer lacks one of {', '.join(names)}") from None


def _on_device(x: Tensor) -> None:
    supported(x.device.type == get_backend_state().device_name, "an operand's device")


def rms_norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    _on_device(x)
    weight, has_weight, eps, part = _read(self, "weight", "has_weight", "variance_epsilon", "variance_size_override")
    supported(part is None, "a variance of part of the row")
    supported(not has_weight or weight.dtype is x.dtype, "a weight of another dtype")
    weight = weight.data if has_weight else None
    if residual is None:
        return fused.model_rms_norm(x, weight, eps)
    return fused.fused_add_rms_norm(x, residual, x.shape[-1:], weight, eps)


def silu_and_mul(self: Any, x: Tensor) -> Tensor:
    _on_device(x)
    return fused.swiglu(x)


def rotary_embedding(self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Any]:
    _on_device(query)
    head_size, cache, is_neox = _read(self, "head_size", "cos_sin_cache", "is_neox_style")
    supported(cache.device == query.device, "vLLM has yet to move its cache")
    vllm_ops.rotary_embedding(positions, query, key, head_size, cache, is_neox)
    return query, key


def flash_attn_varlen_func(
    *, q: Tensor, k: Tensor, v: Tensor, max_seqlen_q: int, cu_seqlens_q: Tensor, max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None, seqused_k: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] | None = None,
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, s_aux: Tensor | None = None, out: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    _on_device(q)
    supported(q.dtype in HALVES and k.dtype is v.dtype is q.dtype, "fp8 operands, or another dtype than a half")
    supported(isinstance(causal, bool), "a causal mask for each sequence")
    supported(alibi_slopes is None or alibi_slopes.device == q.device, "slopes on another device")
    supported(not needs_grad((q, k, v)), "a gradient")
    return functional.flash_attn_varlen_func(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k, seqused_k, softmax_scale=softmax_scale,
        causal=causal, window_size=window_size, softcap=softcap, alibi_slopes=alibi_slopes, block_table=block_table,
        return_softmax_lse=return_softmax_lse, out=out, s_aux=s_aux,
    )  # fmt: skip


# These choose and schedule vLLM's own kernel, or apply to fp8 operands alone.
_IGNORED = ("fa_version", "scheduler_metadata", "num_splits", "deterministic", "q_descale", "k_descale", "v_descale")
_LAYERS = "vllm.model_executor.layers"
_BACKENDS = "vllm.v1.attention.backends"

PATCHES = [
    FunctionPatch(f"{_LAYERS}.layernorm", "RMSNorm.forward_cuda", rms_norm),
    FunctionPatch(f"{_LAYERS}.activation", "SiluAndMul.forward_cuda", silu_and_mul),
    FunctionPatch(f"{_LAYERS}.rotary_embedding", "RotaryEmbedding.forward_cuda", rotary_embedding),
    FunctionPatch(
        "vllm.v1.attention.ops.paged_attn", "PagedAttention.write_to_paged_cache", vllm_ops.reshape_and_cache
    ),
    # `FlashAttentionImpl` calls the first, and vision encoders the second. The first is imported from the second.
    FunctionPatch(f"{_BACKENDS}.flash_attn", "flash_attn_varlen_func", flash_attn_varlen_func, _IGNORED),
    FunctionPatch(f"{_BACKENDS}.fa_utils", "flash_attn_varlen_func", flash_attn_varlen_func, _IGNORED),
]
