"""The forward pass for decoding and for variable-length batches: Flash-Decoding (Dao et al., 2023) with packed GQA.

    out = sum_i(exp(max_i - max) acc_i) / sum_i(exp(max_i - max) sum_i), over the splits i of the keys

One program runs FlashAttention's online softmax for BLOCK_M (query, head) pairs that share a KV head, so K and V are
read once for the whole GQA group. If that leaves SMs idle, the keys are split among programs (split-KV), and a second
kernel merges their partial results by the formula above.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import online_softmax, scores, spans, tiles, varlen
from flag_gems.ops.attention.problem import Attention, fit_stages
from flag_gems.ops.matmul.gemm import IN_ORDER, Start
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.variants import constant

_MERGE_BLOCKS = (16, 128)  # the merge kernel has one variant for up to each of these numbers of splits


class PackedSizes(NamedTuple):
    tiles: int  # of packed rows, for each sequence and KV head
    splits: int
    kv_heads: int
    group: int
    queries: int
    keys: int


@triton.jit
def _attend(
    state, q, inputs, scoring, window, pages, item, start, stop,
    IS_RETRY: tl.constexpr, PRECISION: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Adds the keys [start, stop) to `state`, which is (row_max, row_sum, acc)."""
    ACC: tl.constexpr = inputs.acc_dtype
    row_max, row_sum, acc = state
    sequence, batch, kv_head, heads, rows, first, last, first_key, queries, keys, low, high = item
    for n in tl.range(start, stop, BLOCK_N, num_stages=1 if IS_RETRY else None):
        columns = n + tl.arange(0, BLOCK_N)
        if pages is not False:
            page, present = varlen.look_up_pages(pages, sequence, columns, stop)
            k = tiles.gather_rows(inputs.k, page, kv_head, columns % pages.size, present)
            v = tiles.gather_rows(inputs.v, page, kv_head, columns % pages.size, present)
        else:
            k = tiles.load_tile(inputs.k, batch, kv_head, first_key + n, first_key + stop, BLOCK_N)
            v = tiles.load_tile(inputs.v, batch, kv_head, first_key + n, first_key + stop, BLOCK_N)
        s = tl.dot(q, k.T, input_precision=PRECISION, out_dtype=ACC)
        s = scores.score(s, scoring, sequence, heads[:, None], rows[:, None], columns[None, :], queries, keys)
        if scores.needs_masking(first, last, n, n + BLOCK_N, low, high, keys):
            s = scores.mask_window(s, window, rows[:, None], columns[None, :], low, high, keys)
        if IS_RETRY:
            v = scores.zero_masked_keys(v, s)
        p, rescale, row_max, row_sum = online_softmax.step(s, scoring, row_max, row_sum)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision=PRECISION, out_dtype=ACC)
    return row_max, row_sum, acc


@triton.jit(debug=True, do_not_specialize=["sinks", "lengths", "pages", "sizes"])
def gems_attention_packed(
    out, lse, partial, inputs, scoring, window, sinks, lengths, pages, sizes, lse_format,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    ACC: tl.constexpr = inputs.acc_dtype
    WIDTH: tl.constexpr = inputs.v.block
    index = tl.program_id(0)
    tile = sizes.tiles - 1 - index % sizes.tiles
    index = index // sizes.tiles
    kv_head = index % sizes.kv_heads
    index = index // sizes.kv_heads
    split, sequence = index % sizes.splits, index // sizes.splits
    BEGIN()

    batch, first_query, first_key, queries, keys = sequence, 0, 0, sizes.queries, sizes.keys
    if lengths.cu_seqlens_q is not False:
        batch = 0
        first_query, queries = varlen.sequence_range(lengths.cu_seqlens_q, sequence, sizes.queries)
        tl.device_assert(queries * sizes.group <= sizes.tiles * BLOCK_M, "a sequence exceeds max_seqlen_q")
    if lengths.cu_seqlens_k is not False:
        first_key, keys = varlen.sequence_range(lengths.cu_seqlens_k, sequence, sizes.keys)
    if lengths.seqused_k is not False:
        keys = tl.load(lengths.seqused_k + sequence)
        tl.device_assert((keys >= 0) & (keys <= sizes.keys), "seqused_k out of range")
        keys = tl.minimum(keys, sizes.keys)
    if tile * BLOCK_M < queries * sizes.group:
        packed = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        rows, heads = packed // sizes.group, kv_head * sizes.group + packed % sizes.group
        first = tile * BLOCK_M // sizes.group
        last = tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // sizes.group, queries - 1)
        low, high = scores.window_offsets(window, queries, keys)
        start, stop = scores.key_range(window, first, last, low, high, keys, BLOCK_N)
        if partial is not None:
            split_keys = tl.cdiv(tl.maximum(stop - start, 0), sizes.splits * BLOCK_N) * BLOCK_N
            start += split * split_keys
            stop = tl.minimum(stop, start + split_keys)
        if scoring.bias is not False:
            if scoring.bias.head_stride is False:
                start, stop = spans.trim_keys(scoring, sequence, start, stop, BLOCK_N)
        if pages is not False:
            varlen.check_pages(pages, sequence, start, stop)

        q = tiles.gather_rows(inputs.q, batch, heads, first_query + rows, rows < queries)
        row_max, row_sum, acc = online_softmax.initial_state(BLOCK_M, WIDTH, ACC)
        item = sequence, batch, kv_head, heads, rows, first, last, first_key, queries, keys, low, high
        row_max, row_sum, acc = _attend(
            (row_max, row_sum, acc), q, inputs, scoring, window, pages, item, start, stop, False, PRECISION, BLOCK_N
        )
        if scoring.has_boolean_mask:  # small tiles, or this rare loop would set the kernel's number of registers
            failed = scores.has_nan(acc)
            row_max, row_sum, acc = _attend(
                online_softmax.reset_if(failed, row_max, row_sum, acc), q, inputs, scoring, window, pages, item, start,
                tl.where(failed, stop, start), True, PRECISION, 16,
            )  # fmt: skip

        if sinks is not None:
            sink = tl.where(split == 0, online_softmax.load_sink(sinks, heads, ACC, scoring.plain), -scores.INF)
            row_max, row_sum, rescale = online_softmax.add_sink(row_max, row_sum, sink, scoring.plain)
            acc = acc * rescale[:, None]
        if partial is None:
            norm, logsumexp = online_softmax.finish(row_max, row_sum, lse_format, scoring.plain)
            tiles.scatter_rows(out, batch, heads, first_query + rows, rows < queries, acc * norm[:, None])
            if lse is not False:
                tl.store(tiles.row_address(lse, batch, heads, first_query + rows), logsumexp, rows < queries)
        else:
            # One record for each (batch, head, query, split): acc, row_max, row_sum, and padding for alignment.
            flat = tl.cast(batch * sizes.kv_heads * sizes.group + heads, tl.int64) * sizes.queries
            record = partial + ((flat + first_query + rows) * sizes.splits + split) * (WIDTH + 8)
            tl.store(record[:, None] + tl.arange(0, WIDTH)[None, :], acc, (rows < queries)[:, None])
            tl.store(record + WIDTH, row_max, rows < queries)
            tl.store(record + WIDTH + 1, row_sum, rows < queries)


@triton.jit(do_not_specialize=["cu_seqlens_q", "sequences", "splits", "heads", "queries"])
def gems_attention_merge(
    out, lse, partial, cu_seqlens_q, sequences, splits, heads, queries, lse_format,
    PLAIN: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, BEGIN: tl.constexpr,
):  # fmt: skip
    """One program merges all splits for `COLUMNS` output columns of one (batch, head, query)."""
    flat = tl.program_id(0)
    batch, head, row = flat // queries // heads, flat // queries % heads, flat % queries
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    used = tl.arange(0, SPLITS) < splits
    records = partial + (flat.to(tl.int64) * splits + tl.arange(0, SPLITS)) * (out.block + 8)
    BEGIN()
    if cu_seqlens_q is not False:  # rows outside of every sequence have no records, and stay as they are
        if (row < tl.load(cu_seqlens_q)) | (row >= tl.load(cu_seqlens_q + sequences)):
            return
    maxima = tl.load(records + out.block, used, other=-scores.INF)
    sums = tl.load(records + out.block + 1, used, other=0.0)
    accs = tl.load(records[:, None] + columns[None, :], used[:, None], other=0.0)
    row_max = tl.max(maxima, 0)
    rescale = online_softmax.rescale_factor(maxima - row_max, PLAIN)
    norm, logsumexp = online_softmax.finish(row_max, tl.sum(sums * rescale, 0), lse_format, PLAIN)
    merged = tl.sum(accs * rescale[:, None], 0) * norm
    tl.store(tiles.row_address(out, batch, head, row) + columns * out.column_stride, merged, columns < out.width)
    if lse is not False:
        tl.store(tiles.row_address(lse, batch, head, row), logsumexp, tl.program_id(1) == 0)


def suits_packing(p: PlanBuilder, a: Attention, lse: TensorSpec | None) -> bool:
    """Whether there are so few queries that a tile of one head's would be mostly padding, or SMs would idle."""
    batch, heads, queries, _ = a.q.shape
    is_padded_or_packed = a.lengths.leftpad_k is not False or a.lengths.cu_seqlens_q is not False
    if a.dropout is not None or is_padded_or_packed or (lse is not None and lse.shape[2] != queries):
        return False
    idles = 2 * batch * heads * cdiv(queries, 64) <= p.hardware.sm_count and a.k.shape[2] >= max(2048, 4 * queries)
    return queries <= 16 or idles or a.lengths.seqused_k is not False  # only this kernel asserts that it is in range


def _default_config(a: Attention, rows: int) -> dict[str, Any]:
    row_bytes = a.head_block * a.q.itemsize
    is_half = a.q.itemsize == 2
    return dict(
        BLOCK_M=16 if rows <= 32 or not is_half else 64,
        BLOCK_N=max(16, min(128 if rows <= 32 else 64, (16384 if is_half else 8192) // row_bytes)),
        PRECISION="ieee",
        PER_PROCESSOR=2,  # programs to aim for on each SM
        LEAST_SPLIT=512,  # up to this many keys, the merge's launch costs more than splitting saves
        num_warps=4,
        num_stages=3,
    )


def plan_packed(
    p: PlanBuilder,
    a: Attention,
    out: TensorSpec,
    lse: TensorSpec | None,
    sequences: varlen.Varlen | None = None,
    start: Start = IN_ORDER,
) -> None:
    batch, heads, queries, _ = a.q.shape
    _, kv_heads, keys, _ = a.k.shape
    sequences = sequences or varlen.Varlen(batch, queries, keys, a.lengths)
    pages, max_keys = None, sequences.max_keys
    if table := sequences.block_table:
        pages = varlen.Pages(table, stride=table.strides[0], total=a.k.shape[0], size=constant(keys))
        keys *= table.shape[1]
    if a.window_left is not None and a.window_right is not None:
        max_keys = min(max_keys, a.window_left + a.window_right + sequences.max_queries)

    rows, streams = sequences.max_queries * a.group, sequences.batch * kv_heads
    features = a.features() | dict(keys=max_keys, packed=rows, streams=streams)
    config = dict(p.config("attention_packed", _default_config(a, rows), **features))
    row_tiles = cdiv(rows, config["BLOCK_M"])
    programs = row_tiles * streams
    wanted, least = config.pop("PER_PROCESSOR") * p.hardware.sm_count, config.pop("LEAST_SPLIT")
    splits = 1
    if a.may_split and max_keys > least and 0 < 2 * programs <= wanted:
        blocks = cdiv(max_keys, config["BLOCK_N"])
        splits = cdiv(blocks, cdiv(blocks, min(wanted // programs, _MERGE_BLOCKS[-1])))
    row_bytes = a.head_block * a.q.itemsize
    config = fit_stages(p, config, 2 * config["BLOCK_M"] * row_bytes, 2 * config["BLOCK_N"] * row_bytes)

    width, scoring = tiles.padded(out.shape[3]), a.scoring(vector_bias=False)
    partial = (
        p.empty((batch * heads * queries * splits * (width + 8),), compute_type(a.q.dtype)) if splits > 1 else None
    )
    p.launch(
        gems_attention_packed,
        programs * splits,
        out=partial is None and tiles.matrices(out),
        lse=partial is None and tiles.row_values(lse),
        partial=partial,
        inputs=a.inputs(),
        scoring=scoring,
        window=a.window(),
        sinks=a.sinks,
        lengths=sequences.lengths,
        pages=pages or False,
        sizes=PackedSizes(row_tiles, splits, kv_heads, a.group, queries, keys),
        lse_format=a.lse_format,
        BEGIN=start.begin,
        **start.options,
        **config,
    )
    if partial is not None:
        block = next(each for each in _MERGE_BLOCKS if splits <= each)
        columns = min(width, 4096 // block)
        p.launch(
            gems_attention_merge,
            (batch * heads * queries, width // columns),
            out=tiles.matrices(out),
            lse=tiles.row_values(lse),
            partial=partial,
            cu_seqlens_q=sequences.lengths.cu_seqlens_q,
            sequences=sequences.batch,
            splits=splits,
            heads=heads,
            queries=queries,
            lse_format=a.lse_format,
            PLAIN=scoring.plain,
            SPLITS=block,
            COLUMNS=columns,
            BEGIN=start.begin,
            **start.options,
        )
