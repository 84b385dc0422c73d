"""Writes tokens' keys and values into a paged cache. Slot `block * block_size + offset`; negative slots are skipped."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv, coalesce
from flag_gems.fused.binding import forward_only
from flag_gems.fused.quantization.per_token_group import LARGEST, quantise
from flag_gems.fused.rows import writes
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dtypes import FLOATS, FP8, INDICES
from flag_gems.runtime.operands import Opaque, TensorSpec
from flag_gems.runtime.variants import constant

Spec = TensorSpec
CACHE_DTYPES = {
    **dict.fromkeys(("auto", "float16", "bfloat16")),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8e4m3"), torch.float8_e4m3fn),
    **dict.fromkeys(("fp8_e5m2", "fp8e5m2"), torch.float8_e5m2),
}

_BLOCK = 1024
_DECLARATION: dict[str, Any] = dict(name="reshape_and_cache", dtypes=FLOATS, opinfos=[])


class _Transfer(NamedTuple):
    """A kernel argument. `shape` is that of one token's elements, and the `*_walk`s are strides over it."""

    source: Any
    token_stride: Any
    source_walk: Any
    cache: Any
    slot_strides: Any  # of the block and of the offset
    cache_walk: Any
    scale: Any
    scale_walk: Any
    shape: Any
    n: Any
    LARGEST: Any  # of the cache's dtype if it is scaled, or 0


@triton.jit
def _load(each, token, index, mask):
    source = each.source + token * each.token_stride + offsets(index, each.shape, each.source_walk)
    values = tl.load(source, mask & (index < each.n), 0.0)
    if each.LARGEST > 0:
        scale = tl.load(each.scale + offsets(index, each.shape, each.scale_walk), index < each.n, 1.0)
        values = quantise(values, scale, each.LARGEST)
    return values


@triton.jit
def _store(each, values, block, offset, index, mask):
    start = each.cache + block * each.slot_strides[0] + offset * each.slot_strides[1]
    tl.store(start + offsets(index, each.shape, each.cache_walk), values, mask & (index < each.n))


@triton.jit(debug=True, do_not_specialize=["slots", "slots_stride", "block_size", "capacity"])
def gems_write_cache(
    first, second, slots, slots_stride, block_size, capacity, INDEX: tl.constexpr, BLOCK: tl.constexpr
):
    token, index = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(INDEX)
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    tl.device_assert(slot < capacity, "a slot is outside the cache")
    mask = (slot >= 0) & (slot < capacity)
    first_values, second_values = _load(first, token, index, mask), _load(second, token, index, mask)
    _store(first, first_values, slot // block_size, slot % block_size, index, mask)
    _store(second, second_values, slot // block_size, slot % block_size, index, mask)


def _transfer(source: Spec, cache: Spec, cache_dtype: str, scale: Spec | None) -> _Transfer:
    """`source` is (token, head, ...), and `cache` (block, offset, head, ...)."""
    valid(source.shape[1:] == cache.shape[2:], "the cache does not fit the heads and their size")
    valid(cache_dtype in CACHE_DTYPES, f"kv_cache_dtype must be one of {', '.join(CACHE_DTYPES)}")
    narrow, shape = CACHE_DTYPES[cache_dtype], source.shape[1:]
    scale_strides = [0] * len(shape)
    if narrow is None:
        valid(cache.dtype in FLOATS, "an 8-bit cache needs an fp8 kv_cache_dtype")
    else:
        valid(cache.dtype in (torch.uint8, narrow), "an fp8 cache must be uint8, or of that fp8 dtype")
        valid(scale and (scale.numel == 1 or scale.shape == shape[:1]), "an fp8 cache needs one scale, or one a head")
        assert scale is not None and narrow in FP8
        cache, scale_strides[0] = cache.bitcast(narrow), scale.strides[0] if scale.numel > 1 else 0
    sizes, walks = coalesce(shape, [source.strides[1:], cache.strides[2:], scale_strides], reorder=False)
    scale_walk = tuple([stride or constant(0) for stride in walks[2]])
    return _Transfer(
        *(source, source.strides[0], walks[0], cache, cache.strides[:2], walks[1]),
        *(Opaque(scale if narrow else source), scale_walk, sizes, source.select(0, 0).numel),
        constant(LARGEST[narrow] if narrow else 0),
    )


def _launch(p: PlanBuilder, slots: Spec, cache_dtype: str, *parts: tuple[Spec, Spec, Spec | None]) -> None:
    valid(slots.ndim == 1 and slots.dtype in INDICES, "slot_mapping must be a vector of integers")
    sources, caches, _ = zip(*parts)
    valid(all(each.shape[0] >= slots.numel and each.dtype in FLOATS for each in sources), "there are too few tokens")
    valid(caches[0].shape[:2] == caches[1].shape[:2], "the caches differ in their blocks")
    transfers = [_transfer(source, cache, cache_dtype, scale) for source, cache, scale in parts]
    blocks, block_size = caches[0].shape[:2]
    reach = max(*[each.select(0, 0).extent for each in sources], *[each.select(0, 0).extent for each in caches])
    index = torch.int32 if reach < 2**30 else torch.int64
    grid = (slots.numel, cdiv(max(each.n for each in transfers), _BLOCK))
    p.launch(
        gems_write_cache, grid, *transfers, slots, slots.strides[0], block_size, blocks * block_size, index, _BLOCK
    )


@op(
    "flag_gems::write_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots,"
    " str cache_dtype, Tensor? k_scale, Tensor? v_scale, bool flash) -> ()",
    **_DECLARATION,
)
def plan_write(
    p: PlanBuilder, key: Spec, value: Spec, key_cache: Spec, value_cache: Spec, slots: Spec, cache_dtype: str,
    k_scale: Spec | None, v_scale: Spec | None, flash: bool,
) -> None:  # fmt: skip
    valid((key.ndim, value.ndim) == (3, 3), "keys and values must be (tokens, heads, size)")
    valid((key_cache.ndim, value_cache.ndim) == (4 if flash else 5, 4), "a cache has the wrong number of dims")
    writes(p, key_cache, value_cache)
    p.interleaved = () if key_cache.is_dense() else (key_cache, value_cache)
    if not flash:
        key_cache, value_cache = key_cache.permute((0, 3, 1, 2, 4)), value_cache.permute((0, 3, 1, 2))
        pieces, x = key_cache.shape[3:]
        valid(key.shape[2] == pieces * x, "the cache does not fit the heads and their size")
        key = key.as_strided((*key.shape[:2], pieces, x), (*key.strides[:2], key.strides[2] * x, key.strides[2]))
    _launch(p, slots, cache_dtype, (key, key_cache, k_scale), (value, value_cache, v_scale))


@op(
    "flag_gems::write_latent_cache(Tensor latent, Tensor rotary, Tensor(a!) cache, Tensor slots, str cache_dtype,"
    " Tensor? scale) -> ()",
    **_DECLARATION,
)
def plan_write_latent(
    p: PlanBuilder, latent: Spec, rotary: Spec, cache: Spec, slots: Spec, cache_dtype: str, scale: Spec | None
) -> None:
    valid((latent.ndim, rotary.ndim, cache.ndim) == (2, 2, 3), "the inputs must have two dims, and the cache three")
    rank, rest = latent.shape[1], rotary.shape[1]
    valid(cache.shape[2] == rank + rest, "the cache's last dim must be the sum of the inputs'")
    writes(p, cache)
    parts = [(latent, cache.narrow(2, 0, rank)), (rotary, cache.narrow(2, rank, rest))]
    _launch(p, slots, cache_dtype, *[(source.unsqueeze(1), part.unsqueeze(2), scale) for source, part in parts])


_write = forward_only("write_cache")
_write_latent = forward_only("write_latent_cache")


def _scale(scale: Any, cache_dtype: str, like: Tensor) -> Tensor | None:
    if CACHE_DTYPES.get(cache_dtype) is None:
        return None
    return like.new_full((), scale, dtype=torch.float32) if isinstance(scale, (int, float)) else scale


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
    k_scale: Any, v_scale: Any,
) -> None:  # fmt: skip
    """Store (T, H, D) keys in (blocks, H, D / x, block_size, x), and values in (blocks, H, D, block_size).

    An fp8 cache holds each value divided by its scale, of which there is one, or one for each head.
    """
    scales = [_scale(each, kv_cache_dtype, key) for each in (k_scale, v_scale)]
    _write(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, *scales, False)


def reshape_and_cache_flash(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
    k_scale: Any, v_scale: Any,
) -> None:  # fmt: skip
    """As `reshape_and_cache`, with both caches (blocks, block_size, H, D)."""
    scales = [_scale(each, kv_cache_dtype, key) for each in (k_scale, v_scale)]
    _write(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, *scales, True)


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str, scale: Any
) -> None:
    """Store (T, rank) and (T, pe) side by side in (blocks, block_size, rank + pe)."""
    _write_latent(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, _scale(scale, kv_cache_dtype, kv_c))
