"""`decode_attention`: checks a call, and plans the kernels of attention_kernels.py."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.decoding import reference
from flag_gems.fused.decoding.attention_kernels import (
    Cache,
    Heads,
    Options,
    Rope,
    Tiles,
    gems_decode_attention,
    gems_decode_merge,
)  # fmt: skip
from flag_gems.fused.decoding.linear import DECLARATION, check_operands
from flag_gems.fused.rows import writes
from flag_gems.ops.matmul.gemm import IN_ORDER, Start, strides_of
from flag_gems.ops.matmul.skinny.kernels import Norm
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec
LARGEST_HEAD, LARGEST_GROUP, _MOST_SPLITS = 256, 64, 32


def _heads(x: Spec) -> Heads:
    return Heads(x, *strides_of(x)[:2])


def _rope(q: Spec, cos: Spec | None, sin: Spec | None, width: int) -> Rope | None:
    if cos is None or sin is None:
        valid(cos is sin, "give both cos and sin, or neither")
        return None
    valid(0 < width <= q.shape[2] and not width % 2, "the rotated width must be even, and at most the head's")
    fits = cos.ndim == 2 and cos.shape[0] in (1, q.shape[0]) and cos.shape[1] in (width, width // 2)
    valid(fits and cos.shape == sin.shape, "cos and sin must be [batch or 1, the rotated width or half of it]")
    return Rope(cos, sin, strides_of(cos)[0], strides_of(sin)[0])


def _default_config(p: PlanBuilder, streams: int, live: int, row_bytes: int) -> dict[str, Any]:
    block = max(16, min(128, 16384 // row_bytes))
    splits = 1 if live <= 4 * block else min(cdiv(live, block), 2 * p.hardware.sm_count // streams, _MOST_SPLITS)
    return dict(BLOCK_N=block, SPLITS=max(1, splits), num_warps=4, num_stages=2)


@op(
    "flag_gems::decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor position,"
    " Tensor? mask, int window, float scale, float softcap, Tensor? sinks, Tensor? cos, Tensor? sin, int rotated,"
    " bool interleaved, Tensor? q_weight, Tensor? k_weight, float eps, float offset) -> Tensor",
    reference=reference.attention,
    name="decode_attention",
    **DECLARATION,
)
def plan_attention(
    p: PlanBuilder, q: Spec, k: Spec, v: Spec, keys: Spec, values: Spec, position: Spec,
    mask: Spec | None, window: int, scale: Number, softcap: Number, sinks: Spec | None, cos: Spec | None,
    sin: Spec | None, rotated: int, interleaved: bool, q_weight: Spec | None, k_weight: Spec | None, eps: Number,
    offset: Number, *, start: Start = IN_ORDER,
) -> Spec:  # fmt: skip
    valid(q.ndim == 3 and keys.ndim == values.ndim == 4, "q must be 3-d, and the cache 4-d")
    (batch, heads, d), (_, kv_heads, capacity, _) = q.shape, keys.shape
    valid(keys.shape == (batch, kv_heads, capacity, d) and values.shape[:3] == keys.shape[:3], "the cache does not fit")
    valid(kv_heads and capacity and not heads % kv_heads, "the heads must be a multiple of the cache's")
    valid(position.numel == 1 and position.dtype in (torch.int32, torch.int64), "position must be one integer")
    valid(mask is None or (mask.ndim == 2 and mask.shape[0] == batch and mask.dtype is torch.bool), "a wrong mask")
    valid(sinks is None or sinks.shape == (heads,), "there must be a sink for each head")
    valid(all(each.shape == (d,) for each in (q_weight, k_weight) if each), "a norm's weight must be [D]")
    valid(all(each.dtype is q.dtype for each in (k, v, keys, values)), "q, k, v and the cache differ in dtype")
    valid(window >= 0, "the window is negative")
    valid(
        k.shape == (batch, kv_heads, d) and v.shape == (*k.shape[:2], values.shape[3]), "k or v does not fit the cache"
    )
    group = heads // kv_heads
    supported(values.shape == keys.shape and q.numel, "no queries, or values of another size than the keys")
    supported(d <= LARGEST_HEAD and group <= LARGEST_GROUP, "a head or a group of heads is too large")
    writes(p, keys, values)
    rope = _rope(q, cos, sin, rotated)
    check_operands(q, k, v, keys, values, mask, sinks, cos, sin, q_weight, k_weight)
    live, block_d = min(window or capacity, capacity), max(16, next_power_of_2(d))
    default = _default_config(p, batch * kv_heads, live, block_d * q.itemsize)
    config = dict(p.config("attention_decode", default, dtype=q.dtype, streams=batch * kv_heads, keys=live, head=d))
    block_n, splits = config.pop("BLOCK_N"), config.pop("SPLITS")
    out = p.empty(q.shape, q.dtype)
    partials = p.empty((batch * heads, splits, block_d + 8), torch.float32) if splits > 1 else None
    options = Options(
        scale=scale,
        softcap=softcap,
        kv_heads=Opaque(kv_heads),
        capacity=Opaque(capacity),
        window=Opaque(live),
        mask_stride=Opaque(mask.strides[0] if mask else 0),
        mask_length=Opaque(mask.shape[1] if mask else 0),
    )
    tiles = Tiles(
        GROUP=constant(group),
        D=constant(d),
        BLOCK_M=constant(max(16, next_power_of_2(group))),
        BLOCK_N=constant(block_n),
        BLOCK_D=constant(block_d),
        ROTATED=constant(rotated if rope else 0),
        TABLE=constant(cos.shape[1] if cos else 0),
        INTERLEAVED=constant(interleaved),
        CAPS=constant(not softcap.equals(0)),
        BEGIN=constant(start.begin),
    )
    p.launch(
        gems_decode_attention,
        (batch * kv_heads, splits),
        out=out,
        partials=partials,
        q=_heads(q),
        k=_heads(k),
        v=_heads(v),
        cache=Cache(Opaque(position), keys, values, *strides_of(keys)[:3], *strides_of(values)[:3]),
        mask=Opaque(mask),
        sinks=Opaque(sinks),
        rope=rope,
        q_norm=q_weight and Norm(q_weight, eps, offset),
        k_norm=k_weight and Norm(k_weight, eps, offset),
        options=options,
        tiles=tiles,
        **config,
        **start.options,
    )
    if partials:
        p.launch(
            gems_decode_merge,
            batch * heads,
            out=out,
            partials=partials,
            splits=Opaque(splits),
            D=d,
            BLOCK_S=max(8, next_power_of_2(splits)),
            BLOCK_D=block_d,
            BEGIN=start.begin,
            **start.options,
        )
    return out


def _fake(q: Tensor, k: Any, v: Any, keys: Tensor, values: Tensor, *others: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], values.shape[3]))


decode_attention = forward_only("decode_attention", _fake)
