"""The next token of each row: the argmax, or a draw after temperature, top-k, top-p and min-p, with no sort.

    token = argmax over the kept i of  logit[i] / T - log(noise[i]),    noise ~ Exponential(1)

That is how `torch.multinomial` draws, so the same noise gives the same token. Top-k and top-p each keep the logits
above a threshold, which a radix select finds four bits at a time: on counts for top-k, on probability mass for top-p.
A row is split into chunks. Each pass writes a histogram for each chunk and the next pass sums them, with no atomics.
Of equal logits top-k keeps all, and top-p the last ones, as a stable ascending sort would.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.rows import writes
from flag_gems.fused.sampling import reference
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Spec = TensorSpec
_INF = tl.constexpr(float("inf"))
_BINS = tl.constexpr(16)
_PASSES = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}  # the leading hex digits of a float32 that can differ


class Logits(NamedTuple):
    """A kernel argument: any (B, V) tensor."""

    data: Spec
    row_stride: int
    step: int
    vocabulary: int


class Search(NamedTuple):
    """A kernel argument: the scratch of one radix select. The first dims are (B, passes)."""

    histograms: Spec  # (..., chunks, 16)
    prefixes: Spec  # the digits of the threshold that were known before the pass
    needs: Spec  # the count or mass still to be kept among the keys with that prefix


@triton.jit
def _key(x, DIGITS: tl.constexpr):
    """The leading hex digits of a uint32 that sorts as the float32 does."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True) >> (32 - 4 * DIGITS)


@triton.jit
def _at(logits, row, token):
    return logits.data + row * logits.row_stride + token.to(tl.int64) * logits.step


@triton.jit
def _load_chunk(logits, BLOCK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = token < logits.vocabulary
    x = tl.load(_at(logits, row, token), exists, 0)
    return row, token, exists, tl.where(exists, x.to(tl.float32), -_INF)


@triton.jit
def _row_max(maxima, row, chunks, CHUNKS: tl.constexpr):
    chunk = tl.arange(0, CHUNKS)
    return tl.max(tl.load(maxima + row * chunks + chunk, chunk < chunks, -_INF))


@triton.jit
def _narrow(search, slot, chunks, share, CHUNKS: tl.constexpr):
    """After the pass in `slot`: the longer prefix, the need within it, and its mass in the chunks after this one.

    A negative need stands for `share` of the total, which the first pass of top-p could not know.
    """
    chunk, digit = tl.arange(0, CHUNKS)[:, None], tl.arange(0, _BINS)
    parts = tl.load(search.histograms + (slot * chunks + chunk) * _BINS + digit[None, :], chunk < chunks, 0.0)
    bins, need = tl.sum(parts, 0), tl.load(search.needs + slot)
    need = tl.where(need < 0, share * tl.sum(bins), need)
    above = tl.sum(tl.where(digit[None, :] > digit[:, None], bins[None, :], 0.0), 1)
    # The lowest occupied bin that the bins above it leave a need for.
    chosen = tl.min(tl.where((bins > 0) & ((above < need) | (above == 0)), digit, _BINS - 1))
    later = tl.sum(tl.where((digit[None, :] == chosen) & (chunk > tl.program_id(1)), parts, 0.0))
    need -= tl.sum(tl.where(digit == chosen, above, 0.0))
    return (tl.load(search.prefixes + slot) * _BINS + chosen).to(tl.uint32), need, later


@triton.jit
def gems_sample_maxima(maxima, logits, BLOCK: tl.constexpr):
    row, _, _, x = _load_chunk(logits, BLOCK)
    tl.store(maxima + row * tl.num_programs(1) + tl.program_id(1), tl.max(tl.where(x != x, _INF, x)))


@triton.jit(do_not_specialize=["index", "top_k"])
def gems_sample_search(
    search, logits, index, top_k, top_p, temperature, maxima, by_count,
    PASSES: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Pass `index` of top-p if there are `maxima`, and otherwise of top-k. `by_count` is top-k's finished search."""
    row, _, exists, x = _load_chunk(logits, BLOCK)
    chunks, slot, share = tl.num_programs(1), row * PASSES + index, tl.cast(top_p, tl.float32)
    key = _key(x, PASSES)
    if maxima is None:
        weight, need = tl.where(exists, 1.0, 0.0), top_k.to(tl.float32)
    else:
        scale = 1.0 / tl.cast(temperature, tl.float32)
        weight, need = tl.exp((x - _row_max(maxima, row, chunks, CHUNKS)) * scale), tl.full((), -1.0, tl.float32)
        if by_count is not None:
            lowest, _, _ = _narrow(by_count, row * PASSES + PASSES - 1, chunks, share, CHUNKS)
            weight = tl.where(key >= lowest, weight, 0.0)
    prefix = tl.zeros((), tl.uint32)
    if index > 0:
        prefix, need, _later = _narrow(search, slot - 1, chunks, share, CHUNKS)
    if tl.program_id(1) == 0:
        tl.store(search.prefixes + slot, prefix.to(tl.int64))
        tl.store(search.needs + slot, need)
    # Outside [0, 16) if the key has another prefix.
    digit = ((key >> (4 * (PASSES - 1 - index)).to(tl.uint32)) ^ (prefix << 4)).to(tl.int32, bitcast=True)
    histogram = search.histograms + (slot * chunks + tl.program_id(1)) * _BINS + tl.arange(0, _BINS)
    tl.store(histogram, tl.sum(tl.where(digit[None, :] == tl.arange(0, _BINS)[:, None], weight[None, :], 0.0), 1))


@triton.jit
def gems_sample_race(
    winners, scores, logits, noise, temperature, top_p, min_p, maxima, by_count, by_mass,
    PASSES: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each chunk's winner, as its value above its inverted index, so that the largest word is the first maximum."""
    row, token, exists, x = _load_chunk(logits, BLOCK)
    chunks, last, share = tl.num_programs(1), row * PASSES + PASSES - 1, tl.cast(top_p, tl.float32)
    score, value = x, x
    if noise is not None:
        key, scale = _key(x, PASSES), 1.0 / tl.cast(temperature, tl.float32)
        shifted = (x - _row_max(maxima, row, chunks, CHUNKS)) * scale
        weight = tl.exp(shifted)
        is_kept = weight >= tl.cast(min_p, tl.float32)
        if by_count is not None:
            lowest, _need, _later = _narrow(by_count, last, chunks, share, CHUNKS)
            is_kept &= key >= lowest
        if by_mass is not None:
            edge, need, later = _narrow(by_mass, last, chunks, share, CHUNKS)
            is_tied = (exists & (key == edge)).to(tl.int32)
            ahead = later + (tl.sum(is_tied) - tl.cumsum(is_tied, 0)).to(tl.float32) * weight
            is_kept &= (key > edge) | ((key == edge) & ((ahead < need) | (ahead == 0)))
        score = tl.where(is_kept, x * scale, -_INF)
        value = tl.where(is_kept, shifted - tl.log(tl.load(_at(noise, row, token), exists, 1.0)), -_INF)
    if scores is not None:
        tl.store(_at(scores, row, token), score, exists)
    rank = tl.where(value != value, 0xFFFFFFFF, _key(value, 8).to(tl.int64))  # `argmax` puts NaN on top
    word = (rank << 31) + (0x7FFFFFFF - token)
    tl.store(winners + row * chunks + tl.program_id(1), tl.max(tl.where(exists, word, 0)))


@triton.jit(do_not_specialize=["chunks"], debug=True)
def gems_sample_winner(tokens, winners, maxima, chunks, CHUNKS: tl.constexpr):
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    if maxima is not None:
        is_finite = tl.abs(_row_max(maxima, row, chunks, CHUNKS)) < _INF
        tl.device_assert(is_finite, "probability tensor contains either `inf`, `nan` or element < 0")
    word = tl.max(tl.load(winners + row * chunks + chunk, chunk < chunks, 0))
    tl.store(tokens + row, 0x7FFFFFFF - (word & 0x7FFFFFFF))


def _as_logits(x: Spec | None) -> Logits | None:
    return None if x is None else Logits(x, x.strides[0] if x.shape[0] > 1 else 0, x.strides[1], x.shape[1])


@op(
    "flag_gems::sample_tokens(Tensor logits, Tensor? noise, float temperature, int top_k, float top_p, float min_p,"
    " Tensor(a!)? scores) -> Tensor",
    reference=reference.sample_tokens,
    name="sample_tokens",
    dtypes=tuple(_PASSES),
    checks_own_dtypes=True,  # any other is rounded to float32, as `generate` rounds it
    opinfos=[],
)
def plan(
    p: PlanBuilder, logits: Spec, noise: Spec | None, temperature: Number, top_k: int, top_p: Number, min_p: Number,
    scores: Spec | None,
) -> Spec:  # fmt: skip
    valid(logits.ndim == 2 and logits.shape[1] > 0, "logits must be (B, V), with at least one token")
    rows, vocabulary = logits.shape
    for each in (noise, scores):
        if each is not None:
            valid(each.shape == logits.shape and each.dtype is torch.float32, "noise and scores are float32 (B, V)")
    if scores is not None:
        writes(p, scores)
    config = p.config("sample_tokens", dict(BLOCK=2048, num_warps=4), rows=rows, vocabulary=vocabulary)
    chunks, passes = cdiv(vocabulary, config["BLOCK"]), _PASSES.get(logits.dtype, 8)
    grid, padded = (rows, chunks), max(next_power_of_2(chunks), 16)
    source = _as_logits(logits)
    shared: dict[str, Any] = dict(logits=source, top_p=top_p.as_float(), temperature=temperature.as_float(), **config)
    shared.update(PASSES=passes, CHUNKS=padded)

    def select(maxima: Spec | None, by_count: Search | None) -> Search:
        histograms = p.empty((rows, passes, chunks, _BINS.value), torch.float32)
        search = Search(histograms, p.empty((rows, passes), torch.int64), p.empty((rows, passes), torch.float32))
        for index in range(passes):
            p.launch(
                gems_sample_search, grid, search=search, index=index, top_k=top_k, maxima=maxima, by_count=by_count,
                **shared,
            )  # fmt: skip
        return search

    maxima = by_count = by_mass = None
    if noise is not None:
        maxima = p.empty(grid, torch.float32)
        p.launch(gems_sample_maxima, grid, maxima=maxima, logits=source, **config)
        by_count = select(None, None) if 0 < top_k < vocabulary else None
        by_mass = None if top_p.equals(1.0) else select(maxima, by_count)
    winners, tokens = p.empty(grid, torch.int64), p.empty((rows,), torch.int64)
    p.launch(
        gems_sample_race, grid, winners=winners, scores=_as_logits(scores), noise=_as_logits(noise),
        min_p=min_p.as_float(), maxima=maxima, by_count=by_count, by_mass=by_mass, **shared,
    )  # fmt: skip
    p.launch(
        gems_sample_winner, rows, tokens=tokens, winners=winners, maxima=maxima, chunks=Opaque(chunks), CHUNKS=padded,
        num_warps=1,
    )  # fmt: skip
    return tokens


_sample = forward_only("sample_tokens", lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.int64))


def sample_tokens(
    logits: Tensor,
    noise: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    scores: Tensor | None = None,
) -> Tensor:
    """A token for each row of (B, V) logits: drawn with float32 Exponential(1) `noise`, or without it the argmax.

    `scores` receives the logits as they were drawn from: divided by the temperature, and -inf where filtered.
    """
    return _sample(logits, noise, temperature, top_k, top_p, min_p, scores)
