"""Chooses between the warp-specialised kernels and the portable ones, and overrides the attention ops."""

from __future__ import annotations

import functools
from typing import Any

import torch

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import backends, own_ops, tiles
from flag_gems.ops.attention.backward import plan_backward
from flag_gems.ops.attention.forward import plan_forward
from flag_gems.ops.attention.packed import plan_packed, suits_packing
from flag_gems.ops.attention.problem import Attention, Gradients, statistic
from flag_gems.ops.attention.schedule import Schedule, schedule
from flag_gems.runtime import triton_private
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import override
from flag_gems.runtime.gluon import gl
from flag_gems.runtime.operands import Descriptor, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.attention import backward, forward
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start

_ROWS = 64  # of one warpgroup
_OPTIONS = dict(num_warps=4, enable_reflect_ftz=True)  # keeping denormal weights would triple the cost of `exp2`
_TILE_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
_VECTOR_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
# In a loop over tiles of 64 rows, ptxas may put a product's operand into the registers of one that is held for the
# next step. 12.8, which Triton 3.6 has, does so in the queries' kernel, and 12.9 in the keys' kernel too.
_KEYS_CAN_BE_HELD = triton_private.VERSION == (3, 6)


def _fits(p: PlanBuilder, a: Attention, *others: TensorSpec) -> bool:
    """The interpreter cannot run Gluon."""
    if p.device_type == "cpu" or a.q.itemsize != 2 or a.dropout is not None or a.before is not None:
        return False
    widths = {tiles.padded(a.q.shape[3]), tiles.padded(a.v.shape[3])}
    return widths in ({64}, {128}) and a.is_plain and all(map(tiles.describable, (a.q, a.k, a.v, *others)))


def _highest_key(a: Attention) -> int:
    """That the first query sees."""
    queries, keys = a.q.shape[2], a.k.shape[2]
    return keys if a.after is None else min(a.after + (keys - queries) * a.from_end, keys)


def _tiles_of(rows: int, *tensors: TensorSpec) -> list[Descriptor]:
    return [tiles.descriptor(each, rows, _TILE_LAYOUT) for each in tensors]


def _programs(p: PlanBuilder, order: Schedule) -> int:
    return min(order.tiles * order.total, p.hardware.processors)


def _stages(p: PlanBuilder, config: dict[str, Any], passing_rows: int, own_rows: int, row_bytes: int) -> int:
    room = p.hardware.shared_memory - own_rows * row_bytes - 1024
    return min(config["STAGES"], room // (2 * passing_rows * row_bytes))


def run_forward(p: PlanBuilder, a: Attention, out: TensorSpec, lse: TensorSpec | None) -> None:
    if suits_packing(p, a, lse):
        return plan_packed(p, a, out, lse, start=early_start(p))
    if not _fits(p, a, out):
        return plan_forward(p, a, out, lse)
    batch, heads, queries, _ = a.q.shape
    # Narrow heads are bound by the softmax, which a third warpgroup hides better, unless its rows are padding.
    three = queries >= 4096 or (a.after is None and -queries % (3 * _ROWS) <= -queries % (2 * _ROWS))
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
        *_tiles_of(_ROWS, out),
        statistic(lse),
        *_tiles_of(_ROWS, a.q),
        *_tiles_of(config["BLOCK"], a.k, a.v),
        a.scoring(),
        order,
        _highest_key(a),
        queries,
        keys,
        a.group,
        unseen=a.unseen_lse,
        CONSUMERS=consumers,
        STAGES=_stages(p, config, config["BLOCK"], 2 * consumers * _ROWS, row_bytes),
        TURNS=config["TURNS"],
        HELD=a.head_block == 64 and consumers == 2,
        **_OPTIONS,
    )


def run_backward(
    p: PlanBuilder, a: Attention, grad: TensorSpec, out: TensorSpec, lse: TensorSpec, into: Gradients
) -> None:
    batch, heads, queries, _ = a.q.shape
    _, key_heads, keys, _ = a.k.shape
    block, row_bytes = 2 * _ROWS, 2 * a.head_block
    length = cdiv(queries, block) * block
    if batch * heads * 2 * length >= 2**31 or not _fits(p, a, grad, out, *into[:3]):
        return plan_backward(p, a, grad, out, lse, into)
    narrow = a.head_block == 64
    # Taking turns gains 2% at most here, and loses 5 to 10% at 16,384 tokens.
    default = dict(SPECIALISED=min(queries, keys) > 128, BLOCK_N=128, BLOCK_M=64, STAGES=4, TURNS=False, HELD=narrow)
    config = p.config("attention_backward_specialised", default, **a.features())
    if not config["SPECIALISED"]:
        return plan_backward(p, a, grad, out, lse, into)
    terms = p.empty((batch * heads * 2 * length,), torch.float32)
    order = schedule(length // block, batch, heads, 2 * keys * row_bytes // a.group)
    p.launch(
        backward.gems_attention_backward_queries_specialised,
        _programs(p, order),
        *_tiles_of(_ROWS, into.q),
        terms,
        *_tiles_of(_ROWS, grad),
        tiles.matrices(out),
        statistic(lse),
        *_tiles_of(_ROWS, a.q),
        *_tiles_of(config["BLOCK_N"], a.k, a.v),
        a.scoring(),
        order,
        _highest_key(a),
        queries,
        keys,
        a.group,
        STAGES=_stages(p, config, config["BLOCK_N"], 3 * block, row_bytes),
        TURNS=config["TURNS"],
        HELD=config["HELD"] and narrow and config["BLOCK_N"] > 64,
        **_OPTIONS,
    )

    # With wide heads the two gradients alone take half of the registers.
    passing = config["BLOCK_M"] if narrow else min(config["BLOCK_M"], 64)
    order = schedule(cdiv(keys, block), batch, key_heads, 2 * queries * row_bytes * a.group)
    p.launch(
        backward.gems_attention_backward_keys_specialised,
        _programs(p, order),
        *_tiles_of(_ROWS, into.k, into.v),
        Descriptor(terms, (passing,), _VECTOR_LAYOUT),
        *_tiles_of(passing, grad, a.q),
        *_tiles_of(_ROWS, a.k, a.v),
        a.scoring(),
        order,
        _highest_key(a),
        queries,
        a.group,
        length,
        STAGES=_stages(p, config, passing, 3 * block, row_bytes + 4),
        TURNS=config["TURNS"],
        HELD=config["HELD"] and narrow and passing <= 64 and _KEYS_CAN_BE_HELD,
        **_OPTIONS,
    )


for _key, _forward, _backward in (
    (backends.FLASH, backends.flash, backends.flash_backward),
    (backends.EFFICIENT, backends.efficient, backends.efficient_backward),
    (backends.CUDNN, backends.cudnn, backends.cudnn_backward),
    (own_ops.ATTENTION, own_ops.attention, own_ops.attention_backward),
):
    override(_key, vendor="nvidia", arch="hopper")(functools.partial(_forward, run=run_forward))
    override(f"{_key}_backward", vendor="nvidia", arch="hopper")(functools.partial(_backward, run=run_backward))
