"""Plans the backward pass: one kernel for dQ, and then one for dK and dV.

Both recompute P. That makes seven matmuls where atomic adds to dQ would need five, but the result is deterministic, and
dQ needs no float32 copy.
"""

from __future__ import annotations

from typing import Any

from flag_gems.ops.attention import row_stats, tiles
from flag_gems.ops.attention.backward_keys import gems_attention_backward_keys
from flag_gems.ops.attention.backward_queries import gems_attention_backward_queries
from flag_gems.ops.attention.group_split import split_groups, sum_splits
from flag_gems.ops.attention.problem import Attention, Gradients, bias_tile_bytes, fit_stages
from flag_gems.ops.attention.sequences import plan_work, stats_length
from flag_gems.ops.attention.spans import plan_spans
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Multiple, TensorSpec
from flag_gems.runtime.planning.variants import constant


def _default_config(a: Attention, resident: str, streamed: str) -> dict[str, Any]:
    """`resident` names the block whose gradient a program accumulates, and `streamed` the one that it loops over."""
    row_bytes = a.head_block * a.q.itemsize
    if a.q.itemsize == 2:
        blocks = (64, 64) if row_bytes <= 128 else (64, 32) if row_bytes <= 256 else (32, 32)
    else:
        blocks = (32, 32) if row_bytes <= 256 else (32, 16) if row_bytes <= 512 else (16, 16)
    stages = 3 if a.q.itemsize == 2 else 2
    return dict(zip((resident, streamed), blocks), PRECISION="ieee", DESCRIPTORS=False, num_warps=4, num_stages=stages)


def plan_backward(
    p: PlanBuilder, a: Attention, grad: TensorSpec, out: TensorSpec, lse: TensorSpec, into: Gradients
) -> None:
    batch, heads, keys = *a.q.shape[:2], a.k.shape[2]
    row_bytes, features = a.head_block * a.q.itemsize, a.features()
    length, planes = stats_length(a, row_stats.ALIGNMENT.value), 3 if a.scoring().has_additive_mask else 2
    buffer = p.empty((batch, heads, planes, length), compute_type(a.q.dtype))
    stats = row_stats.RowStats(buffer, Multiple(length, row_stats.ALIGNMENT.value), constant(planes))

    config = dict(p.config("attention_backward_queries", _default_config(a, "BLOCK_M", "BLOCK_N"), **features))
    block_m, block_n, use_tma = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS") and a.is_dense
    config = fit_stages(p, config, 3 * block_m * row_bytes, 2 * block_n * row_bytes + bias_tile_bytes(a, config))
    spans, a = plan_spans(p, a) if into.bias is None else (False, a)
    shared = dict(
        stats=stats,
        scoring=a.scoring(),
        unbiased=spans and a.without_bias().scoring(),
        window=a.window(),
        dropout=a.dropout_argument(),
        spans=spans,
    )
    work = plan_work(p, a, block_m)
    p.launch(
        gems_attention_backward_queries,
        work.order.tiles * work.order.total,
        grad_q=tiles.matrices(into.q, use_tma * block_m, in_parts=True),
        grad_bias=into.bias is not None and tiles.RowValues._make((into.bias, *strides_of(into.bias)[:3], keys)),
        grad_out=tiles.matrices(grad, use_tma * block_m, in_parts=True),
        saved=row_stats.saved(a, out, lse, into),
        inputs=a.inputs(use_tma * block_m, use_tma * block_n, in_parts=True),
        work=work,
        **shared,
        **config,
    )

    config = dict(p.config("attention_backward_keys", _default_config(a, "BLOCK_N", "BLOCK_M"), **features))
    block_m, block_n, use_tma = config["BLOCK_M"], config["BLOCK_N"], config.pop("DESCRIPTORS") and a.is_dense
    per_stage = 2 * block_m * (row_bytes + 8) + bias_tile_bytes(a, config)
    config = fit_stages(p, config, 2 * block_n * row_bytes, per_stage)
    splits, partial = split_groups(p, a, into, block_n)
    work = plan_work(p, a, block_n, by_keys=True, splits=splits)
    p.launch(
        gems_attention_backward_keys,
        work.order.tiles * work.order.total,
        grad_k=tiles.matrices(partial.k, use_tma * block_n, in_parts=True),
        grad_v=tiles.matrices(partial.v, use_tma * block_n, in_parts=True),
        grad_out=tiles.matrices(grad, use_tma * block_m, in_parts=True),
        inputs=a.inputs(use_tma * block_m, use_tma * block_n, in_parts=True),
        work=work,
        **shared,
        **config,
    )
    sum_splits(p, splits, partial, into)
