"""The cache writes in plain PyTorch, and what `kv_cache_dtype` means."""

from __future__ import annotations

import torch
from torch import Tensor

from flag_gems.fused.quantization.formats import E4M3, platform_fp8
from flag_gems.fused.quantization.reference import quantise
from flag_gems.runtime.dispatch.reference import widened

Maybe = Tensor | None
_E4M3_NAMES, _E5M2_NAMES = ("fp8", "fp8_e4m3", "fp8e4m3"), ("fp8_e5m2", "fp8e5m2")
FP8_NAMES = (*_E4M3_NAMES, *_E5M2_NAMES)
CACHE_DTYPES = ("auto", "float16", "bfloat16", *FP8_NAMES)


def fp8_format(cache_dtype: str, stored: torch.dtype) -> torch.dtype | None:
    """The format of a cache whose tensor has the dtype `stored`, which may be uint8. None if it is not quantised."""
    if cache_dtype in _E4M3_NAMES:
        return stored if stored in E4M3 else platform_fp8()
    return torch.float8_e5m2 if cache_dtype in _E5M2_NAMES else None


def _write(source: Tensor, cache: Tensor, slots: Tensor, cache_dtype: str, scale: Maybe) -> None:
    """`source` is (token, head, size), and `cache` (block, offset, head, ...)."""
    fp8, values = fp8_format(cache_dtype, cache.dtype), widened(source)[: len(slots)]
    if fp8 is not None:
        assert scale is not None, "an fp8 cache needs a scale"
        values, cache = quantise(values, scale.reshape(-1, 1), fp8).view(torch.uint8), cache.view(torch.uint8)
    used = slots[slots >= 0]
    values = values[slots >= 0].reshape(len(used), *cache.shape[2:])
    cache[used // cache.shape[1], used % cache.shape[1]] = values.to(cache.dtype)


def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, cache_dtype: str,
    k_scale: Maybe, v_scale: Maybe, flash: bool,
) -> None:  # fmt: skip
    _write(key, key_cache if flash else key_cache.movedim(3, 1), slots, cache_dtype, k_scale)
    _write(value, value_cache if flash else value_cache.movedim(3, 1), slots, cache_dtype, v_scale)


def write_latent_cache(
    latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, cache_dtype: str, scale: Maybe
) -> None:
    _write(torch.cat((latent, rotary), 1)[:, None], cache[:, :, None], slots, cache_dtype, scale)
