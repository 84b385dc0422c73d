"""Chooses between the warp-specialised kernels and the portable ones, and overrides the attention ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from flag_gems.ops.attention import aten_varlen, backends, own_ops, row_stats, tiles
from flag_gems.ops.attention.backward import plan_backward
from flag_gems.ops.attention.forward import plan_forward
from flag_gems.ops.attention.group_split import split_groups, sum_splits
from flag_gems.ops.attention.packed import plan_packed, suits_packing
from flag_gems.ops.attention.problem import Attention, Gradients
from flag_gems.ops.attention.sequences import Work, plan_work, stats_length
from flag_gems.runtime.adapters.gluon import gl
from flag_gems.runtime.declare import override
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Descriptor, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.attention import backward_keys, backward_queries, forward
from flag_gems.vendors.nvidia.hopper.ops.attention.operands import (
    ROWS,
    Widths,
    common_arguments,
    descriptors,
    fits,
    inputs,
    most_stages,
    widths_of,
)
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start

_ITEM_ROWS = 2 * ROWS  # in the backward pass
_NARROW = Widths((64,), (64,))
_VECTOR_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
# In a loop over tiles of 64 rows, ptxas 12.8 and 12.9 may overwrite a wgmma operand that is kept in registers for the
# next step with P or dS, which have the same shape. So only loops over tiles of 128 keep one there.
_HELD_BLOCK = 128


def _programs(p: PlanBuilder, work: Work) -> int:
    return min(work.order.tiles * work.order.total, p.hardware.sm_count)


def _is_light(a: Attention) -> bool:
    """Whether the softmax needs no registers beyond the scores themselves."""
    return a.is_plain and a.dropout is None


def run_forward(p: PlanBuilder, a: Attention, out: TensorSpec, lse: TensorSpec | None) -> None:
    if suits_packing(p, a, lse):
        return plan_packed(p, a, out, lse, start=early_start(p))
    if not fits(p, a, out):
        return plan_forward(p, a, out, lse)
    queries, widths = a.q.shape[2], widths_of(a)
    # At head size 64 the softmax is the bottleneck. A third warpgroup hides it better, unless its rows are padding.
    three = queries >= 4096 or (a.window_right is None and -queries % (3 * ROWS) <= -queries % (2 * ROWS))
    three = three and a.is_dense and a.window_left is None
    default = dict(SPECIALISED=queries > 128, BLOCK=128, CONSUMERS=2 + three, STAGES=3, TURNS=True)
    config = p.config("attention_forward_specialised", default, **a.features())
    if not config["SPECIALISED"]:
        return plan_forward(p, a, out, lse)
    consumers = config["CONSUMERS"] if widths == _NARROW and _is_light(a) else 2  # a third leaves few registers
    block = config["BLOCK"] if sum(widths.v) <= 128 and widths.total <= 320 else 64
    work = plan_work(p, a, consumers * ROWS)
    p.launch(
        forward.gems_attention_forward_specialised,
        _programs(p, work),
        out=descriptors(a, out, widths.v),
        lse=tiles.row_values(lse),
        inputs=inputs(a, widths, ROWS, block),
        dropout=a.dropout_argument(a.dropout is not None and p.random(None, 4)),
        sinks=a.sinks or False,
        work=work,
        lse_format=a.lse_format,
        CONSUMERS=consumers,
        STAGES=min(config["STAGES"], most_stages(p, sum(widths.qk), widths.v, consumers, 2 * block * widths.total)),
        PINGPONG=config["TURNS"],
        IN_REGISTERS=widths == _NARROW and consumers == 2 and block == _HELD_BLOCK,
        **common_arguments(a, widths),
    )


def run_backward(
    p: PlanBuilder, a: Attention, grad: TensorSpec, out: TensorSpec, lse: TensorSpec, into: Gradients
) -> None:
    batch, heads, queries, _ = a.q.shape
    length = stats_length(a, _ITEM_ROWS)
    if batch * heads * 2 * length >= 2**31 or not fits(p, a, grad, out, into.q, into.k, into.v):
        return plan_backward(p, a, grad, out, lse, into)
    widths = widths_of(a)
    # TURNS is ping-pong scheduling: it gains 2% at most here, and loses 5 to 10% at 16,384 tokens. HELD keeps Q and dO
    # in registers.
    default = dict(SPECIALISED=min(queries, a.k.shape[2]) > 128, BLOCK_N=128, BLOCK_M=128, STAGES=4, TURNS=False)
    config = p.config("attention_backward_specialised", default | dict(HELD=True), **a.features())
    if not config["SPECIALISED"]:
        return plan_backward(p, a, grad, out, lse, into)
    stats = p.empty((batch * heads * 2 * length,), torch.float32)
    shared = common_arguments(a, widths) | dict(length=length, dropout=a.dropout_argument(), PINGPONG=config["TURNS"])

    largest = 32 if widths.total > 384 else 64 if widths.total > 256 or not _is_light(a) else 128
    block = min(config["BLOCK_N"], largest)
    work = plan_work(p, a, _ITEM_ROWS)
    p.launch(
        backward_queries.gems_attention_backward_queries_specialised,
        _programs(p, work),
        grad_q=descriptors(a, into.q, widths.qk),
        stats=stats,
        grad_out=descriptors(a, grad, widths.v),
        saved=row_stats.saved(a, out, lse, into),
        inputs=inputs(a, widths, ROWS, block),
        work=work,
        STAGES=min(config["STAGES"], most_stages(p, widths.total, widths.qk, 2, 2 * block * widths.total)),
        IN_REGISTERS=config["HELD"] and widths == _NARROW and block == _HELD_BLOCK,
        **shared,
    )
    _plan_keys(p, a, grad, stats, into, config, shared)


def _plan_keys(
    p: PlanBuilder, a: Attention, grad: TensorSpec, stats: TensorSpec, into: Gradients, config: dict[str, Any],
    shared: dict[str, Any],
) -> None:  # fmt: skip
    widths = widths_of(a)
    is_apart = widths.total > 320
    columns = (
        max(map(sum, widths)) if is_apart else widths.total
    )  # of the accumulators, which take half a register each
    is_tight = columns > (256 if _is_light(a) else 192) or widths.total > 384
    block = min(config["BLOCK_M"], 32 if is_tight else 128 if widths == _NARROW and _is_light(a) else 64)
    splits, partial = split_groups(p, a, into, _ITEM_ROWS)
    work = plan_work(p, a, _ITEM_ROWS, by_keys=True, splits=splits)
    grad_k, grad_v = descriptors(a, partial.k, widths.qk), descriptors(a, partial.v, widths.v)
    for own_k, own_v in [(grad_k, False), (False, grad_v)] if is_apart else [(grad_k, grad_v)]:
        p.launch(
            backward_keys.gems_attention_backward_keys_specialised,
            _programs(p, work),
            grad_k=own_k,
            grad_v=own_v,
            stats=Descriptor(stats, (block,), _VECTOR_LAYOUT),
            grad_out=descriptors(a, grad, widths.v, block),
            inputs=inputs(a, widths, block, ROWS),
            work=work,
            STAGES=min(config["STAGES"], most_stages(p, widths.total, widths.qk, 2, 2 * block * (widths.total + 4))),
            **shared,
        )
    sum_splits(p, splits, partial, into)


_OVERRIDES: dict[str, Callable[..., Any]] = {
    backends.FLASH: functools.partial(backends.flash, run=run_forward),
    backends.EFFICIENT: functools.partial(backends.efficient, run=run_forward),
    backends.CUDNN: functools.partial(backends.cudnn, run=run_forward),
    own_ops.ATTENTION: functools.partial(own_ops.attention, run=run_forward),
    f"{backends.FLASH}_backward": functools.partial(backends.flash_backward, run=run_backward),
    f"{backends.EFFICIENT}_backward": functools.partial(backends.efficient_backward, run=run_backward),
    f"{backends.CUDNN}_backward": functools.partial(backends.cudnn_backward, run=run_backward),
    aten_varlen.FORWARD: functools.partial(aten_varlen.forward, run=run_forward),
    aten_varlen.BACKWARD: functools.partial(aten_varlen.backward, run=run_backward),
    own_ops.ATTENTION_BACKWARD: functools.partial(own_ops.attention_backward, run=run_backward),
}

for _key, _planner in _OVERRIDES.items():
    override(_key, vendor="nvidia", arch="hopper")(_planner)
