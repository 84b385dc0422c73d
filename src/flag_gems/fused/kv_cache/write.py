"""Writes tokens' keys and values into vLLM's paged KV cache (Kwon et al., "PagedAttention", 2023).

A token's slot is `block * block_size + offset`, and a negative one is skipped. One program copies BLOCK elements of one
token's key and as many of its value, and quantises them if the cache is fp8.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.indexing import offsets
from flag_gems.engines.layout import cdiv, coalesce
from flag_gems.fused.binding import forward_only
from flag_gems.fused.kv_cache import reference
from flag_gems.fused.kv_cache.reference import CACHE_DTYPES, FP8_NAMES, fp8_format
from flag_gems.fused.quantization.formats import LARGEST
from flag_gems.fused.quantization.per_token_group import quantise
from flag_gems.fused.rows import writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant, constant

Spec = TensorSpec

_BLOCK = 1024
_DECLARATION: dict[str, Any] = dict(name="reshape_and_cache", dtypes=FLOATS, opinfos=[])


class _Transfer(NamedTuple):
    """A kernel argument. `shape` is that of one token's elements, and the `*_strides` go with it."""

    source: Spec
    token_stride: int
    source_strides: tuple[int, ...]
    cache: Spec
    block_stride: int
    offset_stride: int
    cache_strides: tuple[int, ...]
    scale: Opaque
    scale_strides: tuple[int | Constant, ...]
    shape: tuple[int, ...]
    n: int
    LARGEST: Constant  # of the cache's dtype if it is scaled, or 0


@triton.jit
def _load(each, token, index, mask):
    source = each.source + token * each.token_stride + offsets(index, each.shape, each.source_strides)
    values = tl.load(source, mask & (index < each.n), 0.0)
    if each.LARGEST > 0:
        scale = tl.load(each.scale + offsets(index, each.shape, each.scale_strides), index < each.n, 1.0)
        values = quantise(values, scale, each.LARGEST)
    return values


@triton.jit
def _store(each, values, block, offset, index, mask):
    start = each.cache + block * each.block_stride + offset * each.offset_stride
    tl.store(start + offsets(index, each.shape, each.cache_strides), values, mask & (index < each.n))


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
    fp8, shape = fp8_format(cache_dtype, cache.dtype), source.shape[1:]
    scale_strides = [0] * len(shape)
    if fp8 is None:
        valid(cache.dtype in FLOATS, "an 8-bit cache needs an fp8 kv_cache_dtype")
    else:
        valid(cache.dtype in (torch.uint8, fp8), "an fp8 cache must be uint8, or of that fp8 dtype")
        valid(scale and (scale.numel == 1 or scale.shape == shape[:1]), "an fp8 cache needs one scale, or one a head")
        assert scale is not None
        cache, scale_strides[0] = cache.bitcast(fp8), scale.strides[0] if scale.numel > 1 else 0
    sizes, strides = coalesce(shape, [source.strides[1:], cache.strides[2:], scale_strides], reorder=False)
    return _Transfer(
        source=source, token_stride=source.strides[0], source_strides=strides[0],
        cache=cache, block_stride=cache.strides[0], offset_stride=cache.strides[1], cache_strides=strides[1],
        scale=Opaque(scale if fp8 else source), scale_strides=tuple([each or constant(0) for each in strides[2]]),
        shape=sizes, n=source.select(0, 0).numel, LARGEST=constant(LARGEST[fp8] if fp8 else 0),
    )  # fmt: skip


def _launch(p: PlanBuilder, slots: Spec, cache_dtype: str, *parts: tuple[Spec, Spec, Spec | None]) -> None:
    valid(slots.ndim == 1 and slots.dtype in INDICES, "slot_mapping must be a vector of integers")
    sources, caches, _ = zip(*parts)
    valid(
        all(each.shape[0] >= slots.numel and each.dtype in FLOATS for each in sources),
        "the inputs must be floats, with a token for each slot",
    )
    valid(caches[0].shape[:2] == caches[1].shape[:2], "the caches differ in their blocks")
    transfers = [_transfer(source, cache, cache_dtype, scale) for source, cache, scale in parts]
    blocks, block_size = caches[0].shape[:2]
    reach = max(*[each.select(0, 0).extent for each in sources], *[each.select(0, 0).extent for each in caches])
    index = torch.int32 if reach < 2**30 else torch.int64
    grid = (slots.numel, cdiv(max(each.n for each in transfers), _BLOCK))
    p.launch(
        gems_write_cache, grid,
        first=transfers[0], second=transfers[1], slots=slots, slots_stride=slots.strides[0], block_size=block_size,
        capacity=blocks * block_size, INDEX=index, BLOCK=_BLOCK,
    )  # fmt: skip


@op(
    "flag_gems::write_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots,"
    " str cache_dtype, Tensor? k_scale, Tensor? v_scale, bool flash) -> ()",
    reference=reference.write_cache,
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
    reference=reference.write_latent_cache,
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
    if cache_dtype not in FP8_NAMES:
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
