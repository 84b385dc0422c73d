"""Chooses between the warp-specialised kernels and the portable ones, and overrides the attention ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import backends, own_ops, tiles
from flag_gems.ops.attention.backward import plan_backward
from flag_gems.ops.attention.forward import plan_forward
from flag_gems.ops.attention.packed import plan_packed, suits_packing
from flag_gems.ops.attention.problem import Attention, Gradients
from flag_gems.ops.attention.schedule import Schedule, schedule
from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.adapters.gluon import gl
from flag_gems.runtime.declare import override
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Descriptor, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.attention import backward_keys, backward_queries, forward
from flag_gems.vendors.nvidia.hopper.ops.attention.pipeline import Sizes
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start

_ROWS = 64  # of one warpgroup's wgmma
_OPTIONS = dict(num_warps=4, enable_reflect_ftz=True)  # keeping denormal weights would triple the cost of `exp2`
_TILE_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
_VECTOR_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
# In a loop over tiles of 64 rows, ptxas may overwrite a wgmma operand that is kept in registers for the next step.
# ptxas 12.8, which Triton 3.6 has, does so in the dQ kernel, and 12.9 in the dK/dV kernel too.
_KV_IN_REGISTERS_IS_SAFE = triton_private.VERSION == (3, 6)


def _fits(p: PlanBuilder, a: Attention, *others: TensorSpec) -> bool:
    """Whether the Gluon kernels can take this call."""
    if not p.capabilities.gluon or a.q.itemsize != 2 or a.dropout is not None or a.window_left is not None:
        return False
    widths = {tiles.padded(a.q.shape[3]), tiles.padded(a.v.shape[3])}
    return widths in ({64}, {128}) and a.is_plain and all(map(tiles.suits_tma, (a.q, a.k, a.v, *others)))


def _sizes(a: Attention) -> Sizes:
    queries, keys = a.q.shape[2], a.k.shape[2]
    high = keys if a.window_right is None else min(a.window_right + (keys - queries) * a.bottom_right, keys)
    return Sizes(high, queries, keys, a.group)


def _tma(x: TensorSpec, rows: int = _ROWS) -> Descriptor:
    return tiles.descriptor(x, rows, _TILE_LAYOUT)


def _programs(p: PlanBuilder, order: Schedule) -> int:
    return min(order.tiles * order.total, p.hardware.sm_count)


def _stages(p: PlanBuilder, config: dict[str, Any], streamed_rows: int, resident_rows: int, row_bytes: int) -> int:
    room = p.hardware.shared_memory - resident_rows * row_bytes - 1024
    return min(config["STAGES"], room // (2 * streamed_rows * row_bytes))


def run_forward(p: PlanBuilder, a: Attention, out: TensorSpec, lse: TensorSpec | None) -> None:
    if suits_packing(p, a, lse):
        return plan_packed(p, a, out, lse, start=early_start(p))
    if not _fits(p, a, out):
        return plan_forward(p, a, out, lse)
    batch, heads, queries, _ = a.q.shape
    # At head size 64 the softmax is the bottleneck. A third warpgroup hides it better, unless its rows are padding.
    three = queries >= 4096 or (a.window_right is None and -queries % (3 * _ROWS) <= -queries % (2 * _ROWS))
    default = dict(SPECIALISED=queries > 128, BLOCK=128, CONSUMERS=2 + three, STAGES=3, TURNS=True)
    config = p.config("attention_forward_specialised", default, **a.features())
    if not config["SPECIALISED"]:
        return plan_forward(p, a, out, lse)
    keys, row_bytes = a.k.shape[2], 2 * a.head_block
    consumers = config["CONSUMERS"] if a.head_block == 64 else 2  # a third would leave too few registers
    order = schedule(cdiv(queries, consumers * _ROWS), batch, heads, 2 * keys * row_bytes // a.group)
    p.launch(
        forward.gems_attention_forward_specialised,
        _programs(p, order),
        out=_tma(out),
        lse=tiles.row_values(lse),
        q=_tma(a.q),
        k=_tma(a.visible(a.k), config["BLOCK"]),
        v=_tma(a.visible(a.v), config["BLOCK"]),
        scoring=a.scoring(),
        order=order,
        sizes=_sizes(a),
        lse_format=a.lse_format,
        CONSUMERS=consumers,
        STAGES=_stages(p, config, config["BLOCK"], 2 * consumers * _ROWS, row_bytes),
        PINGPONG=config["TURNS"],
        IN_REGISTERS=a.head_block == 64 and consumers == 2,
        **_OPTIONS,
    )


def run_backward(
    p: PlanBuilder, a: Attention, grad: TensorSpec, out: TensorSpec, lse: TensorSpec, into: Gradients
) -> None:
    batch, heads, queries, _ = a.q.shape
    _, kv_heads, keys, _ = a.k.shape
    block, row_bytes = 2 * _ROWS, 2 * a.head_block
    length = cdiv(queries, block) * block
    if batch * heads * 2 * length >= 2**31 or not _fits(p, a, grad, out, into.q, into.k, into.v):
        return plan_backward(p, a, grad, out, lse, into)
    narrow = a.head_block == 64
    # TURNS is ping-pong scheduling: it gains 2% at most here, and loses 5 to 10% at 16,384 tokens. HELD keeps the
    # resident tiles in registers.
    default = dict(SPECIALISED=min(queries, keys) > 128, BLOCK_N=128, BLOCK_M=64, STAGES=4, TURNS=False, HELD=narrow)
    config = p.config("attention_backward_specialised", default, **a.features())
    if not config["SPECIALISED"]:
        return plan_backward(p, a, grad, out, lse, into)
    stats = p.empty((batch * heads * 2 * length,), torch.float32)
    order = schedule(length // block, batch, heads, 2 * keys * row_bytes // a.group)
    p.launch(
        backward_queries.gems_attention_backward_queries_specialised,
        _programs(p, order),
        grad_q=_tma(into.q),
        stats=stats,
        grad_out=_tma(grad),
        out=tiles.matrices(out),
        lse=tiles.row_values(lse),
        q=_tma(a.q),
        k=_tma(a.visible(a.k), config["BLOCK_N"]),
        v=_tma(a.visible(a.v), config["BLOCK_N"]),
        scoring=a.scoring(),
        order=order,
        sizes=_sizes(a),
        STAGES=_stages(p, config, config["BLOCK_N"], 3 * block, row_bytes),
        PINGPONG=config["TURNS"],
        IN_REGISTERS=config["HELD"] and narrow and config["BLOCK_N"] > 64,
        **_OPTIONS,
    )

    # At head size 128, dK and dV alone take half of the registers.
    block_m = config["BLOCK_M"] if narrow else min(config["BLOCK_M"], 64)
    order = schedule(cdiv(keys, block), batch, kv_heads, 2 * queries * row_bytes * a.group)
    p.launch(
        backward_keys.gems_attention_backward_keys_specialised,
        _programs(p, order),
        grad_k=_tma(into.k),
        grad_v=_tma(into.v),
        stats=Descriptor(stats, (block_m,), _VECTOR_LAYOUT),
        grad_out=_tma(grad, block_m),
        q=_tma(a.q, block_m),
        k=_tma(a.visible(a.k)),
        v=_tma(a.visible(a.v)),
        scoring=a.scoring(),
        order=order,
        sizes=backward_keys.KeySizes(_sizes(a).high, queries, a.group, length),
        STAGES=_stages(p, config, block_m, 3 * block, row_bytes + 4),
        PINGPONG=config["TURNS"],
        IN_REGISTERS=config["HELD"] and narrow and block_m <= 64 and _KV_IN_REGISTERS_IS_SAFE,
        **_OPTIONS,
    )


_OVERRIDES: dict[str, Callable[..., Any]] = {
    backends.FLASH: functools.partial(backends.flash, run=run_forward),
    backends.EFFICIENT: functools.partial(backends.efficient, run=run_forward),
    backends.CUDNN: functools.partial(backends.cudnn, run=run_forward),
    own_ops.ATTENTION: functools.partial(own_ops.attention, run=run_forward),
    f"{backends.FLASH}_backward": functools.partial(backends.flash_backward, run=run_backward),
    f"{backends.EFFICIENT}_backward": functools.partial(backends.efficient_backward, run=run_backward),
    f"{backends.CUDNN}_backward": functools.partial(backends.cudnn_backward, run=run_backward),
    own_ops.ATTENTION_BACKWARD: functools.partial(own_ops.attention_backward, run=run_backward),
}

for _key, _planner in _OVERRIDES.items():
    override(_key, vendor="nvidia", arch="hopper")(_planner)
