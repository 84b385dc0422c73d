"""FlashInfer's norms, gated activations and attention, behind the signatures of our slots and of aten."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import Unsupported, supported
from flag_gems.runtime.dispatch.external import needs_grad
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.dtypes import HALVES

_HEAD_SIZES = (64, 128, 256)
_DECODE_GROUPS = (1, 2, 4, 8)  # GQA group sizes: query heads per KV head
_MOST_DECODE_HEADS = 32  # its split-KV kernel needs a resident block per KV head

_failed: set[tuple[Any, ...]] = set()


def obstacle(target: str | None) -> str | None:
    if not (target and target.startswith("sm_") and int(target[3:]) >= 80):
        return f"FlashInfer needs sm_80 or later, and the target is {target or 'no GPU'}"
    return None if importlib.util.find_spec("flashinfer") else "FlashInfer is not installed (flashinfer-python)"


def library() -> Any:
    return importlib.import_module("flashinfer")


def _call(name: str, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """FlashInfer compiles a kernel at its first call. One that fails is not tried again."""
    kernel = name, first.dtype, first.shape[-1]
    if kernel not in _failed:
        try:
            return getattr(library(), name)(first, *args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _failed.add(kernel)
            message = f"flashinfer.{name} failed, so the next kernel runs instead: {type(error).__name__}: {error}"
            notices.warn(message, notices.KernelFailureWarning)
    raise Unsupported("FlashInfer failed")


def _screen(*tensors: Tensor) -> None:
    first = tensors[0]
    supported(first.dtype in HALVES and all(each.dtype is first.dtype for each in tensors), "an operand's dtype")
    is_ours = first.device.type == get_backend_state().device_name
    supported(is_ours and all(each.device == first.device for each in tensors), "an operand's device")
    supported(all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors), "a tensor subclass")
    supported(all(each.ndim and 0 < each.numel() < 2**31 for each in tensors), "an empty or a huge operand")
    supported(not needs_grad(tensors), "FlashInfer has no backward pass")


def _aligned(x: Tensor) -> Tensor:
    """FlashInfer loads 16 bytes at a time without checking, and its offsets have 32 bits."""
    *outer, last = x.stride()
    fits = last == 1 and not x.data_ptr() % 16 and not x.is_neg() and all(each and not each % 8 for each in outer)
    if fits and sum(size * stride for size, stride in zip(x.shape, outer)) < 2**31:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _rms_norm(name: str, x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None) -> Any:
    if weight is None:
        raise Unsupported("no weight")
    _screen(x, weight, *([] if residual is None else [residual]))
    supported(weight.shape == x.shape[-1:] and not len(weight) % 8, "rows that are not whole 16 bytes")
    supported(residual is None or residual.shape == x.shape, "the residual's shape")
    total = x if residual is None else x + residual  # FlashInfer's fused form would overwrite both
    rows = _aligned(total.reshape(-1, len(weight)))
    out = _call(name, rows, _aligned(weight.detach()), eps, out=rows.new_empty(rows.shape), enable_pdl=False)
    return out.view(x.shape) if residual is None else (out.view(x.shape), total)


def _gated(name: str, gate: Tensor, up: Tensor) -> Tensor:
    """FlashInfer takes gate and up as the two halves of one tensor, as a fused projection returns them."""
    _screen(gate, up)
    width = gate.shape[-1]
    shares_storage = gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
    are_halves = shares_storage and up.storage_offset() == gate.storage_offset() + width and gate.stride(-1) == 1
    supported(are_halves and gate.shape == up.shape and gate.stride() == up.stride(), "not the halves of one tensor")
    packed = gate.as_strided((*gate.shape[:-1], 2 * width), gate.stride())
    supported(packed.is_contiguous() and packed.numel() < 2**31, "rows that are not dense")
    supported(not width % 8 and not packed.data_ptr() % 16, "rows that are not whole 16 bytes")
    return _call(name, packed.view(-1, 2 * width), enable_pdl=False).view(gate.shape)


def swiglu(A: Tensor, B: Tensor) -> Tensor:
    return _gated("silu_and_mul", A, B)


def geglu(x: Tensor, y: Tensor, approximate: str = "none") -> Tensor:
    supported(approximate in ("none", "tanh"), "an unknown approximation")
    return _gated("gelu_and_mul" if approximate == "none" else "gelu_tanh_and_mul", x, y)


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, with_lse: bool) -> tuple[Tensor, Any]:
    """On (batch, heads, tokens, size). FlashInfer takes one sequence, so the batch is folded into the heads."""
    _screen(q, k, v)
    supported(q.ndim == k.ndim == 4 and k.shape == v.shape, "the ranks, or values unlike the keys")
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    supported(k.shape == (batch, key_heads, keys, size) and not heads % key_heads, "shapes that do not fit")
    supported(size in _HEAD_SIZES, "the head size")
    supported(batch * heads < 2**16, "too many heads")
    supported(not causal or queries == keys, "a causal mask that is not square")
    supported(scale is None or scale > 0, "a scale that is not positive")
    flat_q, flat_k, flat_v = (_aligned(each.flatten(0, 1)) for each in (q, k, v))
    decodes = queries == 1 and not with_lse and heads // key_heads in _DECODE_GROUPS
    if decodes and len(flat_k) <= _MOST_DECODE_HEADS and flat_k.is_contiguous() and flat_v.is_contiguous():
        out = _call("single_decode_with_kv_cache", flat_q[:, 0].contiguous(), flat_k, flat_v, "HND", sm_scale=scale)
        return out.view(q.shape), None
    # Tokens come first: given the layout "HND", FlashInfer 0.7's kernel for sm_90 takes the heads for the tokens.
    operands = [each.transpose(0, 1) for each in (flat_q, flat_k, flat_v)]
    result = _call("single_prefill_with_kv_cache", *operands, causal=causal, sm_scale=scale, return_lse=with_lse)
    out, lse = result if with_lse else (result, None)
    if lse is not None:  # it comes in base 2
        lse = (lse.t() * math.log(2)).contiguous().view(batch, heads, queries)
    return out.view(queries, batch, heads, size).permute(1, 2, 0, 3), lse


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    supported(attn_mask is None and not dropout_p, "a mask, or dropout")
    supported(enable_gqa or query.shape[:-2] == key.shape[:-2], "heads that differ without enable_gqa")
    return _attend(query, key, value, is_causal, scale, False)[0]


def _like_query(out: Tensor, q: Tensor) -> Tensor:
    """Stock's layout, which a compiled graph relies on."""
    return torch.empty_like(q).copy_(out)


def flash_backend(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, is_causal: bool, return_debug_mask: bool, scale: float | None
) -> tuple[Any, ...]:
    supported(not dropout_p and not return_debug_mask, "dropout")
    out, lse = _attend(q, k, v, is_causal, scale, True)
    seed, unused = (q.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return _like_query(out, q), lse, None, None, q.shape[2], k.shape[2], seed, unused, q.new_empty(0)


def cudnn_backend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, compute_lse: bool, dropout_p: float, is_causal: bool,
    return_debug_mask: bool, scale: float | None,
) -> tuple[Any, ...]:  # fmt: skip
    supported(bias is None and not dropout_p and not return_debug_mask, "a mask, or dropout")
    out, lse = _attend(q, k, v, is_causal, scale, compute_lse)
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    lse = lse.unsqueeze(-1).clone() if compute_lse else None
    return _like_query(out, q), lse, None, None, q.shape[2], k.shape[2], seed, offset, None


KERNELS: dict[tuple[str, str], Callable[..., Any]] = {
    ("rms_norm", "standard"): functools.partial(_rms_norm, "rmsnorm"),
    ("rms_norm", "gemma"): functools.partial(_rms_norm, "gemma_rmsnorm"),
    ("swiglu", "standard"): swiglu,
    ("geglu", "standard"): geglu,
    ("attention", "standard"): attention,
    ("_scaled_dot_product_flash_attention", "default"): flash_backend,
    ("_scaled_dot_product_cudnn_attention", "default"): cudnn_backend,
}
