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
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Descriptor, Opaque, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.attention import (
    backward_keys,
    backward_queries,
    dropout_tiles,
    forward,
    mask_tables,
)
from flag_gems.vendors.nvidia.hopper.ops.attention.operands import (
    ROWS,
    Widths,
    bias_descriptor,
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
_LEAST_WAVES = 4  # in a section of heads. With fewer, a causal mask can leave one program twice the mean's work


def _plan_work(p: PlanBuilder, a: Attention, block: int, by_keys: bool = False, splits: int = 1) -> Work:
    return plan_work(p, a, block, by_keys, splits, _LEAST_WAVES * p.hardware.sm_count)


def _programs(p: PlanBuilder, work: Work) -> int:
    return min(work.order.tiles * work.order.total, p.hardware.sm_count)


def _is_light(a: Attention) -> bool:
    """Whether the softmax needs next to no registers beyond the scores themselves."""
    return a.without_bias().is_plain and (a.dropout is None or a.has_cudnns_dropout)


def _is_bare(a: Attention) -> bool:
    """Whether this is head size 64, with nothing but a scale and a window."""
    return widths_of(a) == _NARROW and a.is_plain and a.dropout is None


def _is_long(a: Attention, tokens: int) -> bool:
    """Whether to take tiles of 128 rows, and not the portable kernels' 64.

    A mask suggests lengths that vary, so a small batch keeps to these kernels, and seldom waits for others to compile.
    """
    return tokens > (128 if a.bias is None else 64 if a.q.shape[0] * a.q.shape[1] > 1024 else 32)


def _bias_columns(a: Attention, block: int) -> int:
    return block * (a.bias is not None)


def _fits(p: PlanBuilder, a: Attention, *others: TensorSpec, otherwise: bool = True) -> bool:
    """Declines a call with cuDNN's dropout that does not fit, because the portable kernels cannot draw its mask."""
    does_fit = otherwise and fits(p, a, *others)
    if a.has_cudnns_dropout:
        supported(does_fit and a.q.shape[2] > 1 and dropout_tiles.knows_cudnns_mask(), backends.DROPOUT)
    return does_fit


def run_forward(p: PlanBuilder, a: Attention, out: TensorSpec, lse: TensorSpec | None) -> None:
    if suits_packing(p, a, lse):
        return plan_packed(p, a, out, lse, start=early_start(p))
    if not _fits(p, a, out):
        return plan_forward(p, a, out, lse)
    queries, widths = a.q.shape[2], widths_of(a)
    # At head size 64 the softmax is the bottleneck. A third warpgroup hides it better, unless its rows are padding.
    three = queries >= 4096 or (a.window_right is None and -queries % (3 * ROWS) <= -queries % (2 * ROWS))
    three = three and a.is_dense and a.window_left is None
    block = 64 if a.bias is not None and a.dropout is not None else 128
    default = dict(SPECIALISED=_is_long(a, queries), BLOCK=block, CONSUMERS=2 + three, STAGES=3, TURNS=True)
    config = p.config("attention_forward_specialised", default, **a.features())
    if not config["SPECIALISED"] and not a.has_cudnns_dropout:
        return plan_forward(p, a, out, lse)
    consumers = config["CONSUMERS"] if _is_bare(a) else 2  # a third leaves few registers
    block = config["BLOCK"] if sum(widths.v) <= 128 and widths.total <= 320 else 64
    held = sum(widths.qk) + _bias_columns(a, block)
    if most_stages(p, held, widths.v, consumers, 2 * block * widths.total) < 2:
        block, held = 64, sum(widths.qk) + _bias_columns(a, 64)
    a, (work,) = mask_tables.plan_ranges(p, a, consumers * ROWS, _plan_work(p, a, consumers * ROWS))
    p.launch(
        forward.gems_attention_forward_specialised,
        _programs(p, work),
        out=descriptors(a, out, widths.v),
        lse=tiles.row_values(lse),
        inputs=inputs(a, widths, ROWS, block),
        bias=bias_descriptor(a, ROWS, block),
        dropout=a.new_dropout(p),
        sinks=a.sinks or False,
        work=work,
        lse_format=a.lse_format,
        CONSUMERS=consumers,
        STAGES=min(config["STAGES"], most_stages(p, held, widths.v, consumers, 2 * block * widths.total)),
        PINGPONG=config["TURNS"],
        **common_arguments(a, widths),
    )


def run_backward(
    p: PlanBuilder, a: Attention, grad: TensorSpec, out: TensorSpec, lse: TensorSpec, into: Gradients
) -> None:
    batch, heads, queries, _ = a.q.shape
    length = stats_length(a, _ITEM_ROWS)
    is_usual = batch * heads * _planes(a) * length < 2**31 and into.bias is None
    if not _fits(p, a, grad, out, into.q, into.k, into.v, otherwise=is_usual):
        return plan_backward(p, a, grad, out, lse, into)
    widths, is_long = widths_of(a), _is_long(a, min(queries, a.k.shape[2]))
    default = dict(SPECIALISED=is_long, BLOCK_N=128, BLOCK_M=128, STAGES=4)
    config = p.config("attention_backward_specialised", default, **a.features())
    if not config["SPECIALISED"] and not a.has_cudnns_dropout:
        return plan_backward(p, a, grad, out, lse, into)
    stats = p.empty((batch * heads * _planes(a) * length,), torch.float32)
    shared = common_arguments(a, widths) | dict(dropout=a.dropout_argument(), FOLDS_STATS=_is_bare(a))

    is_pipelined = a.is_plain and a.dropout is None and widths.total <= 320
    is_roomy = _is_light(a) and a.dropout is None and widths.total <= (128 if is_pipelined else 256)
    largest = 32 if widths.total > 384 else 128 if is_roomy else 64
    block, stages = _fit_block(p, a, config, min(config["BLOCK_N"], largest), 0)
    splits, partial = split_groups(p, a, into, _ITEM_ROWS)
    works = _plan_work(p, a, _ITEM_ROWS), _plan_work(p, a, _ITEM_ROWS, by_keys=True, splits=splits)
    a, (work, by_keys) = mask_tables.plan_ranges(p, a, _ITEM_ROWS, *works)
    mask_tables.plan_row_offsets(p, a, lse, stats, length)
    p.launch(
        backward_queries.gems_attention_backward_queries_specialised,
        _programs(p, work),
        grad_q=descriptors(a, into.q, widths.qk),
        stats=(stats, Opaque(length)),
        saved=row_stats.saved(a, out, lse, into),
        inputs=(*inputs(a, widths, ROWS, block), descriptors(a, grad, widths.v)),
        bias=bias_descriptor(a, ROWS, block),
        work=work,
        PIPELINED=is_pipelined,
        **stages,
        **shared,
    )
    _plan_keys(p, a, grad, stats, partial, by_keys, config, shared)
    sum_splits(p, splits, partial, into)


def _planes(a: Attention) -> int:
    return 2 if a.bias is None else mask_tables.PLANES.value


def _fit_block(
    p: PlanBuilder, a: Attention, config: dict[str, Any], block: int, planes: int
) -> tuple[int, dict[str, int]]:
    """The largest streamed tile up to `block` that has room for two stages, and the stages of a backward kernel."""
    widths = widths_of(a)

    def room(resident_stages: int) -> int:
        held = resident_stages * widths.total + _bias_columns(a, block)
        return most_stages(p, held, widths.qk, 2, 2 * block * (widths.total + 2 * planes))

    while block > 32 and room(1) < 2:
        block //= 2
    resident_stages = 2 if room(2) >= 3 else 1
    return block, dict(STAGES=min(config["STAGES"], room(resident_stages)), RESIDENT_STAGES=resident_stages)


def _plan_keys(
    p: PlanBuilder, a: Attention, grad: TensorSpec, stats: TensorSpec, into: Gradients, work: Work,
    config: dict[str, Any], shared: dict[str, Any],
) -> None:  # fmt: skip
    widths = widths_of(a)
    is_apart = widths.total > 320
    columns = max(map(sum, widths)) if is_apart else widths.total  # of the accumulators, at half a register each
    is_tight = columns > (256 if _is_light(a) else 192) or widths.total > 384
    largest = 32 if is_tight else 128 if widths == _NARROW and _is_light(a) and a.dropout is None else 64
    block, stages = _fit_block(p, a, config, min(config["BLOCK_M"], largest), _planes(a))
    grad_k, grad_v = descriptors(a, into.k, widths.qk), descriptors(a, into.v, widths.v)
    for own_k, own_v in [(grad_k, False), (False, grad_v)] if is_apart else [(grad_k, grad_v)]:
        p.launch(
            backward_keys.gems_attention_backward_keys_specialised,
            _programs(p, work),
            grad_k=own_k,
            grad_v=own_v,
            stats=Descriptor(stats, (block,), _VECTOR_LAYOUT),
            length=stats_length(a, _ITEM_ROWS),
            inputs=(*inputs(a, widths, block, ROWS), descriptors(a, grad, widths.v, block)),
            bias=bias_descriptor(a, block, ROWS),
            work=work,
            **stages,
            **shared,
        )


_OVERRIDES: dict[str, Callable[..., Any]] = {
    backends.FLASH: functools.partial(backends.flash, run=run_forward),
    backends.EFFICIENT: functools.partial(backends.efficient, run=run_forward),
    backends.CUDNN: functools.partial(backends.cudnn, run=run_forward, draws_mask=True),
    own_ops.ATTENTION: functools.partial(own_ops.attention, run=run_forward),
    f"{backends.FLASH}_backward": functools.partial(backends.flash_backward, run=run_backward),
    f"{backends.EFFICIENT}_backward": functools.partial(backends.efficient_backward, run=run_backward),
    f"{backends.CUDNN}_backward": functools.partial(backends.cudnn_backward, run=run_backward, draws_mask=True),
    aten_varlen.FORWARD: functools.partial(aten_varlen.forward, run=run_forward),
    aten_varlen.BACKWARD: functools.partial(aten_varlen.backward, run=run_backward),
    own_ops.ATTENTION_BACKWARD: functools.partial(own_ops.attention_backward, run=run_backward),
}

for _key, _planner in _OVERRIDES.items():
    override(_key, vendor="nvidia", arch="hopper")(_planner)
