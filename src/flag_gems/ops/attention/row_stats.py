"""The numbers for each query that the backward pass needs: delta = rowsum(dO * O) - dlse, and the logsumexp."""

from __future__ import annotations

from typing import Literal, NamedTuple

import triton
import triton.language as tl

from flag_gems.ops.attention import head_parts, online_softmax, scores, tiles
from flag_gems.ops.attention.problem import Attention, Gradients
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import Constant

# Beyond this, rounding a float32 logsumexp can change the weights by more than 6e-5. At 1e9 it drops all of log(sum).
COARSE_LSE = tl.constexpr(1024.0)
ALIGNMENT = tl.constexpr(16)  # of each sequence in `RowStats`


class RowStats(NamedTuple):
    """What the dQ kernel leaves for the dK/dV kernel: each query's offset, delta and log2_sum.

    `data` is (batch, heads, planes, length). Only an additive mask needs the third, which is otherwise 0.
    """

    data: TensorSpec
    length: Multiple
    planes: Constant


class Saved(NamedTuple):
    """The forward pass's results, and the gradients besides dS that meet delta."""

    out: tiles.Matrices
    lse: tiles.RowValues | Literal[False]
    grad_lse: tiles.RowValues | Literal[False]
    sinks: Opaque | Literal[False]
    grad_sinks: tiles.RowValues | Literal[False]
    has_sinks: bool  # last: Triton 3.6 loses the constants of a nested tuple unless one of the outer tuple's follows


def saved(a: Attention, out: TensorSpec, lse: TensorSpec, into: Gradients) -> Saved:
    sinks = into.sinks is not None and Opaque(a.sinks)
    results = tiles.matrices(out, in_parts=True), tiles.row_values(lse)
    return Saved(*results, tiles.row_values(a.grad_lse), sinks, tiles.row_values(into.sinks), into.sinks is not None)


@triton.jit
def finish_delta(delta, offset, saved, batch, head, tokens, inside, PLAIN: tl.constexpr):
    """Subtracts the logsumexp's gradient, and stores each query's term of the sink's: -exp(sink - lse) * delta."""
    if saved.grad_lse is not False:
        delta -= tl.load(tiles.row_address(saved.grad_lse, batch, head, tokens), inside, other=0.0)
    if saved.has_sinks:
        sink = online_softmax.load_sink(saved.sinks, head, offset.dtype, PLAIN)
        weight = online_softmax.rescale_factor(sink - offset, PLAIN)
        tl.store(tiles.row_address(saved.grad_sinks, batch, head, tokens), -weight * delta, inside)
    return delta


@triton.jit
def is_coarse(lse):
    return (tl.abs(lse) > COARSE_LSE) & (lse != scores.INF)


@triton.jit
def refine_rows(
    offset, coarse, q, inputs, scoring, window, item, start, stop, PRECISION: tl.constexpr, BLOCK_N: tl.constexpr
):
    """(offset, log2_sum). A large finite mask over a whole row, as left padding gives, leaves a logsumexp too coarse
    to normalise by. Blocks with such a row redo the online softmax, and keep its maximum and its sum apart."""
    ACC: tl.constexpr = inputs.acc_dtype
    sequence, batch, head, kv_head, first, queries, keys, k_start, k_end, low, high, _ = item
    rows = first + tl.arange(0, q[0].shape[0])[:, None]
    row_max, row_sum, _unused = online_softmax.initial_state(q[0].shape[0], 1, ACC)
    for n in tl.range(start, tl.where(tl.max(coarse.to(tl.int32), 0) > 0, stop, start), BLOCK_N, num_stages=1):
        columns = n + tl.arange(0, BLOCK_N)[None, :]
        k = head_parts.load(inputs.k, batch, kv_head, k_start + n, k_end, BLOCK_N)
        s = head_parts.dot_rows(q, k, PRECISION, ACC)
        s = scores.score(s, scoring, sequence, head, rows, columns, queries, keys)
        s = scores.mask_window(s, window, rows, columns, low, high, keys)
        _p, _rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
    return tl.where(coarse, row_max, offset), tl.where(coarse, tl.log2(tl.maximum(row_sum, 1.0)), 0.0)


@triton.jit
def address(stats, flat_head, start):
    return stats.data + flat_head.to(tl.int64) * stats.planes * stats.length + start


@triton.jit
def probabilities(s, scoring, offset, log2_sum, FROM_NATURAL: tl.constexpr):
    """P = exp(s - offset) / 2^log2_sum, where only an additive mask that is read has a `log2_sum`.

    With `FROM_NATURAL`, `offset` is in natural units though `scoring` is plain.
    """
    if scoring.has_additive_mask:
        return tl.exp2((s - offset) * scores.LOG2E - log2_sum)
    elif FROM_NATURAL:
        return online_softmax.exp_scores(s, scoring, tl.maximum(offset, -2e38) * scores.LOG2E)
    else:
        return online_softmax.exp_scores(s, scoring, offset)
