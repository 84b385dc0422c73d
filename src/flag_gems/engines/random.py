"""Draws the very numbers that stock's CUDA kernels draw, and advances the generator as far.

Stock launches as many threads as the device holds. Thread t reads Philox stream t, a block of four words in each round
of its loop. A round gives each thread `pieces` runs of `run` adjacent elements: with T threads, run p of thread t in
round r starts at element ((r * pieces + p) * T + t) * run. Philox can be computed at any position, so our grid is free.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from flag_gems.engines import random_kernels as kernels
from flag_gems.engines.arguments import DeviceFunction, Integers
from flag_gems.engines.layout import cdiv, coalesce, index_type
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import GeneratorSpec, Int64, Multiple, Opaque, RandomState, TensorSpec
from flag_gems.runtime.planning.variants import constant

OTHER_NUMBERS = "other random numbers than stock's"
ELSEWHERE = "under the default policy, every call on a vendor whose stock kernels draw other numbers"
_STOCK_BLOCK = 256
_WORDS = 4
_INT32_MAX = 2**31 - 1


class Sampler(NamedTuple):
    """A device function from a block of four words to that many `samples`."""

    fn: DeviceFunction
    samples: int


class Walk(NamedTuple):
    data: TensorSpec
    strides: Integers


WORDS = Sampler(kernels.words, 4)
LONG_WORDS = Sampler(kernels.long_words, 2)


def matches_stock() -> bool:
    vendor = get_backend_state().vendor
    return vendor is not None and vendor.matches_stock_random


def uniform(dtype: torch.dtype) -> Sampler:
    """Samples from (0, 1], for a result of `dtype`."""
    return Sampler(kernels.uniform_doubles, 2) if dtype is torch.float64 else Sampler(kernels.uniform_floats, 4)


def normal(dtype: torch.dtype) -> Sampler:
    if dtype is torch.float64:
        return Sampler(kernels.normal_doubles, 2)
    return Sampler(kernels.stock_normal_floats if matches_stock() else kernels.normal_floats, 4)


def stock_threads(p: PlanBuilder) -> int:
    """Stock launches fewer for a tensor with fewer elements, which changes nothing: it then needs only one piece."""
    hardware = p.hardware
    return hardware.sm_count * (hardware.threads_per_sm // _STOCK_BLOCK) * _STOCK_BLOCK


def words_for(p: PlanBuilder, n: int, per_round: int) -> int:
    """How far a launch advances the generator, if a thread takes `per_round` of the `n` elements from each block."""
    return cdiv(n, stock_threads(p) * per_round) * _WORDS


def reserve(p: PlanBuilder, generator: GeneratorSpec | None, words: int) -> RandomState:
    if not matches_stock():
        p.prefer_stock(OTHER_NUMBERS)
    return p.random(generator, cdiv(words, _WORDS) * _WORDS)


def fill(
    p: PlanBuilder,
    out: TensorSpec,
    generator: GeneratorSpec | None,
    sampler: Sampler,
    fn: Any,
    numbers: Sequence[Any] = (),
    ins: Sequence[TensorSpec] = (),
) -> None:
    """`out = fn(sample, dtype, *ins, *numbers)`, in the order of the output's memory, as stock's distributions go."""
    if not out.numel:
        return
    sizes, walks = coalesce(out.shape, [each.expand(out.shape).strides for each in (out, *ins)])
    parts = list(_addressable([each.as_strided(sizes, walk) for each, walk in zip((out, *ins), walks)]))
    words = [words_for(p, part[0].numel, sampler.samples) for part in parts]
    skipped = words_for(p, out.numel, sampler.samples) if len(parts) > 1 else 0  # stock reserves these, then splits
    state = reserve(p, generator, skipped + sum(words))
    for part, used in zip(parts, words):
        draw(p, state, sampler, fn, part[:1], part[1:], numbers, pieces=sampler.samples, skipped=skipped)
        skipped += used


def _addressable(tensors: list[TensorSpec]) -> Iterator[list[TensorSpec]]:
    """Halves the first tensor's longest extent until int32 can count its bytes, as TensorIterator does."""
    first = tensors[0]
    if first.numel <= _INT32_MAX and (first.extent - 1) * first.itemsize < _INT32_MAX:
        yield tensors
        return
    dim = max(range(first.ndim), key=lambda each: (first.shape[each] - 1) * first.strides[each])
    half = first.shape[dim] // 2
    for start, length in ((0, half), (half, first.shape[dim] - half)):
        yield from _addressable([each.narrow(dim, start, length) for each in tensors])


def draw(
    p: PlanBuilder,
    state: RandomState,
    sampler: Sampler,
    fn: Any,
    outs: Sequence[TensorSpec],
    ins: Sequence[TensorSpec],
    numbers: Sequence[Any],
    *,
    run: int = 1,
    pieces: int = 1,
    threads: int | None = None,
    skipped: int = 0,
) -> None:
    """Launch `outs = fn(sample, dtype, *ins, *numbers)` on tensors of one shape, numbering elements row by row."""
    tensors, n = [*outs, *ins], outs[0].numel
    sizes, walks = coalesce(outs[0].shape, [each.strides for each in tensors], reorder=False)
    threads = threads or stock_threads(p)
    label = fn.__name__.strip("_")
    is_large = n > 8 * stock_threads(p)
    if run > 1:
        default = dict(BLOCK=(256 if is_large else 128) * run, num_warps=4)
    else:
        default = dict(BLOCK=256 if not is_large else 512 if ins or outs[0].itemsize > 2 else 1024, num_warps=4)
    config = p.config("random_runs" if run > 1 else "random", default, numel=n, dtype=outs[0].dtype, op=label)
    block = math.gcd(config["BLOCK"] // run, threads)
    adjacent = max(block // (config["num_warps"] * p.hardware.warp_size), 1) if run == 1 else 1
    grid = min(cdiv(n, block * run), threads // block), cdiv(n, threads * pieces * run)
    index = index_type(*tensors) if n + threads * pieces * run < _INT32_MAX else torch.int64
    operands = [Walk(each, walk) for each, walk in zip(tensors, walks)]
    ragged = n % 8 != 0
    p.launch(
        kernels.draw,
        grid,
        outs=tuple(operands[: len(outs)]),
        ins=tuple(operands[len(outs) :]),
        numbers=tuple(numbers),
        sizes=(constant(0), *sizes[1:]),
        n=Opaque(n) if ragged else n,
        threads=Multiple(threads, 16),
        state=state,
        skipped=Int64(skipped // _WORDS),
        SAMPLE=sampler.fn,
        FN=fn,
        tile=kernels.Tile(constant(run), constant(pieces), constant(block), constant(adjacent)),
        RAGGED=ragged and is_large,
        INDEX=index,
        label=label,
        num_warps=config["num_warps"],
    )
