"""vLLM's `torch.ops`, in terms of the fused ops. The schemas are those of vLLM 0.35."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from flag_gems import fused
from flag_gems.patches.targets import OpPatch
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.dtypes import ANY_FP8

F = TypeVar("F", bound=Callable[..., Any])

PATCHES: list[OpPatch] = []

_ops = torch.ops.flag_gems
_CACHES = (
    "Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping, str kv_cache_dtype,"
    " Tensor k_scale, Tensor v_scale"
)


def _patch(schema: str, fake: Callable[..., Any] | None = None) -> Callable[[F], F]:
    def add(kernel: F) -> F:
        PATCHES.append(OpPatch(schema if " -> " in schema else f"{schema} -> ()", kernel, fake))
        return kernel

    return add


@_patch("_C::rms_norm(Tensor! result, Tensor input, Tensor? weight, float epsilon)")
def rms_norm(result: Tensor, x: Tensor, weight: Tensor | None, epsilon: float) -> None:
    _ops.norm_into(x, weight, epsilon, "llama", result)


@_patch("_C::fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor? weight, float epsilon)")
def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    fused.fused_add_rms_norm(x, residual, x.shape[-1:], weight, epsilon)


def _gated(activation: str, out: Tensor, x: Tensor, limit: float | None = None) -> None:
    _ops.gated_into(*x.tensor_split(2, -1), activation, limit, out)


@_patch("_C::mul_and_silu(Tensor! out, Tensor input)")
def mul_and_silu(out: Tensor, x: Tensor) -> None:
    up, gate = x.tensor_split(2, -1)
    fused.silu_and_mul_out(gate, up, out)


_patch("_C::silu_and_mul(Tensor! result, Tensor input)")(functools.partial(_gated, "silu"))
_patch("_C::gelu_and_mul(Tensor! out, Tensor input)")(functools.partial(_gated, "gelu"))
_patch("_C::gelu_tanh_and_mul(Tensor! out, Tensor input)")(functools.partial(_gated, "gelu_tanh"))


@_patch("_C::silu_and_mul_with_clamp(Tensor! result, Tensor input, float limit, float alpha=1.0, float beta=0.0)")
def silu_and_mul_with_clamp(result: Tensor, x: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0) -> None:
    supported(alpha == 1 and beta == 0, "alpha or beta")
    _gated("silu", result, x, limit)


@_patch(
    "_C::rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache,"
    " bool is_neox, int rope_dim_offset=0, bool inverse=False)"
)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cache: Tensor, is_neox: bool,
    offset: int = 0, inverse: bool = False,
) -> None:  # fmt: skip
    """Queries and keys are (*, heads * head_size) or (*, heads, head_size). The cache's width says how much turns."""
    supported(not offset and not inverse, "rope_dim_offset or inverse")
    supported(
        cache.ndim == 2 and cache.shape[1] <= head_size and positions.ndim in (1, 2), "the cache or the positions"
    )

    def turning_part(x: Tensor) -> Tensor:
        supported(x.shape[: positions.ndim] == positions.shape, "positions unlike the tokens")
        if x.ndim == positions.ndim + 1:
            x = x.unflatten(-1, (x.shape[-1] // head_size, head_size))
        supported(x.shape[positions.ndim + 1 :] == (head_size,), "heads of another size")
        return x[..., : cache.shape[1]]

    q = turning_part(query)
    k = q[..., :0, :] if key is None else turning_part(key)
    fused.apply_rotary_pos_emb(q, k, *cache.tensor_split(2, -1), positions, not is_neox, inplace=True)


@_patch("_C::cutlass_scaled_mm(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias)")
def cutlass_scaled_mm(out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Any) -> None:
    fused.cutlass_scaled_mm(out, a, b, a_scales, b_scales, bias)


@_patch(
    "_C::per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps,"
    " float fp8_min, float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed, bool dummy_is_tma_aligned)"
)
def per_token_group_fp8_quant(
    x: Tensor, out: Tensor, scales: Tensor, group_size: int, eps: float, low: float, high: float, powers: bool,
    is_transposed: bool = False, is_aligned: bool = False,
) -> None:  # fmt: skip
    """The scales' strides say all that the last two arguments do."""
    supported(out.dtype in ANY_FP8 and high == -low == torch.finfo(out.dtype).max, "a range other than the dtype's")
    supported(scales.dtype is torch.float32, "packed scales")
    _ops.quantise_groups_into(x, group_size, eps, powers, out, scales)


@_patch(
    "_C::apply_repetition_penalties_(Tensor! logits, Tensor prompt_mask, Tensor output_mask,"
    " Tensor repetition_penalties)"
)
def apply_repetition_penalties_(logits: Tensor, in_prompt: Tensor, in_output: Tensor, penalties: Tensor) -> None:
    fused.apply_repetition_penalties(logits, in_prompt, in_output, penalties)


def _drop_padding(weights: Tensor, ids: Tensor, is_padding: Tensor | None) -> None:
    """A token that only pads the batch goes to no expert."""
    if is_padding is not None:
        weights.masked_fill_(is_padding[:, None], 0)
        (ids.view(torch.int32) if ids.dtype is torch.uint32 else ids).masked_fill_(is_padding[:, None], -1)


@_patch(
    "_moe_C::topk_softmax(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices,"
    " Tensor gating_output, bool renormalize, Tensor? bias=None, Tensor? is_padding=None)"
)
def topk_softmax(
    weights: Tensor, ids: Tensor, sources: Tensor, logits: Tensor, renormalize: bool = False,
    bias: Tensor | None = None, is_padding: Tensor | None = None,
) -> None:  # fmt: skip
    supported(bias is None, "a bias")
    fused.topk_softmax(weights, ids, sources, logits, renormalize)
    _drop_padding(weights, ids, is_padding)


def _fake_choice(scores: Tensor, groups: int, kept: int, topk: int, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(scores.new_empty((scores.shape[0], topk), dtype=dtype) for dtype in (torch.float32, torch.int32))


@_patch(
    "_moe_C::grouped_topk(Tensor scores, int n_group, int topk_group, int topk, bool renormalize,"
    " float routed_scaling_factor, Tensor bias, int scoring_func, Tensor? is_padding=None) -> (Tensor, Tensor)",
    _fake_choice,
)
def grouped_topk(
    scores: Tensor, groups: int, kept: int, topk: int, renormalize: bool, factor: float, bias: Tensor,
    scoring: int = 0, is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    supported(scoring in (0, 1), "the scoring function")
    weights, ids = fused.grouped_topk(scores, groups, kept, topk, renormalize, factor, bias, scoring)
    _drop_padding(weights, ids, is_padding)
    return weights, ids


@_patch(
    "_moe_C::moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, Tensor! sorted_token_ids,"
    " Tensor! experts_ids, Tensor! num_tokens_post_pad, Tensor? maybe_expert_map=None, Tensor!? scatter_idx=None)"
)
def moe_align_block_size(
    ids: Tensor, experts: int, block_size: int, sorted_ids: Tensor, blocks: Tensor, total: Tensor,
    expert_map: Tensor | None = None, scatter_idx: Tensor | None = None,
) -> None:  # fmt: skip
    supported(scatter_idx is None, "scatter_idx")
    if expert_map is not None:  # here it drops the choices of other ranks' experts
        ids = expert_map[ids.long().clamp(0, experts - 1)].masked_fill_((ids < 0) | (ids >= experts), -1)
    fused.moe_align_block_size_triton(ids, experts, block_size, sorted_ids, blocks, total)


@_patch("_moe_C::moe_sum(Tensor input, Tensor! output, Tensor? topk_ids=None, Tensor? expert_map=None)")
def moe_sum(x: Tensor, output: Tensor, ids: Tensor | None = None, expert_map: Tensor | None = None) -> None:
    supported(ids is None and expert_map is None, "topk_ids or expert_map")
    fused.moe_sum(x, output)


@_patch(f"_C_cache_ops::reshape_and_cache({_CACHES}, bool interleaved_v=False)")
def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
    k_scale: Tensor, v_scale: Tensor, interleaved_v: bool = False,
) -> None:  # fmt: skip
    supported(not interleaved_v, "interleaved_v")
    slots = slot_mapping.flatten()
    fused.reshape_and_cache(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale)


@_patch(f"_C_cache_ops::reshape_and_cache_flash({_CACHES})")
def reshape_and_cache_flash(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, cache_dtype: str,
    k_scale: Tensor, v_scale: Tensor,
) -> None:  # fmt: skip
    fused.reshape_and_cache_flash(key, value, key_cache, value_cache, slots, cache_dtype, k_scale, v_scale)


@_patch(
    "_C_cache_ops::concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping,"
    " str kv_cache_dtype, Tensor scale, bool skip_scale=False)"
)
def concat_and_cache_mla(
    latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, cache_dtype: str, scale: Tensor,
    skip_scale: bool = False,
) -> None:  # fmt: skip
    supported(not skip_scale, "skip_scale")
    fused.concat_and_cache_mla(latent, rotary, cache, slots, cache_dtype, scale)
