"""The discrete distributions. `randint` and `randint_like` decompose into `random_`."""

from __future__ import annotations

import itertools
import math

import torch
import triton
import triton.language as tl

from flag_gems.engines import maths, random
from flag_gems.engines.layout import cdiv
from flag_gems.engines.maths import libdevice
from flag_gems.ops.sampling.continuous import TINY, fill_in_place, stock_log
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import NotOurs, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, NUMERIC
from flag_gems.runtime.planning.operands import GeneratorSpec, Int64, Number, TensorSpec

_WIDE_RANGE = 2**28  # from here on, the remainder of a 32-bit word would be visibly uneven
_BERNOULLI_WORDS = 10


@triton.jit
def _bernoulli(sample, dtype: tl.constexpr, chance):
    return sample < chance.to(sample.dtype)


@op("bernoulli_.float", name="bernoulli", declines=random.ELSEWHERE)
def bernoulli_number(p: PlanBuilder, x: TensorSpec, chance: Number, generator: GeneratorSpec | None) -> TensorSpec:
    valid(chance.within(0, 1), "the probability is out of range")
    return fill_in_place(p, x, generator, random.uniform(x.dtype), _bernoulli, chance)


@triton.jit
def _bernoulli_each(sample, dtype: tl.constexpr, chance):
    chance = chance.to(tl.float64 if dtype == tl.float64 else tl.float32)
    tl.device_assert((chance >= 0) & (chance <= 1), "a probability is out of range")
    return sample.to(chance.dtype) <= chance


def _flip_coins(p: PlanBuilder, out: TensorSpec, chances: TensorSpec, generator: GeneratorSpec | None) -> TensorSpec:
    """Stock gives a thread four adjacent elements, after sorting the dims whose order both tensors agree on."""
    if chances.on_host:
        raise NotOurs("an operand is on the CPU")
    valid(chances.dtype in FLOATS, "the probabilities are no floats")
    p.elementwise = True
    tensors = [out, chances.expand(out.shape)]
    for outer, inner in itertools.combinations(range(out.ndim), 2):
        rises = [each.strides[inner] - each.strides[outer] for each in tensors]
        if tensors[0].shape[outer] > 1 and tensors[0].shape[inner] > 1 and max(rises) > 0 and min(rises) >= 0:
            tensors = [each.transpose(outer, inner) for each in tensors]
    if out.numel:
        state = random.reserve(p, generator, _BERNOULLI_WORDS)
        sampler, threads = random.uniform(torch.float32), cdiv(out.numel, 4096) * 1024
        random.draw(p, state, sampler, _bernoulli_each, tensors[:1], tensors[1:], (), run=4, threads=threads)
    return out


@op("bernoulli_.Tensor", name="bernoulli", opinfos=[])
def bernoulli_tensor(p: PlanBuilder, x: TensorSpec, chances: TensorSpec, generator: GeneratorSpec | None) -> TensorSpec:
    return _flip_coins(p, p.output(x.shape, x.dtype, any_layout=True), chances, generator)


@op("bernoulli", "bernoulli.out", dtypes=FLOATS, opinfos=[])
def bernoulli(p: PlanBuilder, chances: TensorSpec, generator: GeneratorSpec | None) -> TensorSpec:
    dtype = (p.destination() or chances).dtype
    return _flip_coins(p, p.output(chances.shape, dtype, any_layout=True), chances, generator)


@triton.jit
def _geometric(sample, dtype: tl.constexpr, chance, FAST: tl.constexpr):
    chance = chance.to(sample.dtype)
    if FAST and sample.dtype == tl.float32:
        failing = libdevice.fast_logf(1.0 - chance)
    else:
        failing = libdevice.log1p(-chance)
    return tl.ceil(maths.divide(stock_log(sample, FAST), failing))


@op("geometric_", dtypes=NUMERIC, declines=random.ELSEWHERE)
def geometric_(p: PlanBuilder, x: TensorSpec, chance: Number, generator: GeneratorSpec | None) -> TensorSpec:
    valid(chance.within(TINY, math.nextafter(1, 0)), "the probability is out of range")
    return fill_in_place(p, x, generator, random.uniform(x.dtype), _geometric, chance, random.matches_stock())


@triton.jit
def integer(word, dtype: tl.constexpr, low, count):
    """A `count` of zero stands for every value of the word."""
    count = count.to(word.dtype)
    return tl.where(count == 0, word, word % tl.maximum(count, 1)).to(tl.int64) + low


def largest_exact(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return round(2 / torch.finfo(dtype).eps)
    return 1 if dtype is torch.bool else torch.iinfo(dtype).max


def _fill_integers(
    p: PlanBuilder, x: TensorSpec, generator: GeneratorSpec | None, low: int, count: int, wide: bool
) -> TensorSpec:
    as_signed = (count + 2**63) % 2**64 - 2**63
    sampler = random.LONG_WORDS if wide else random.WORDS
    return fill_in_place(p, x, generator, sampler, integer, Int64(low), Int64(as_signed))


@op("random_.from", name="random", opinfos=[])
def random_between(
    p: PlanBuilder, x: TensorSpec, low: int, high: int | None, generator: GeneratorSpec | None
) -> TensorSpec:
    if high is None and low == -(2**63):
        valid(x.dtype in (torch.int64, torch.float64, torch.float32, torch.bfloat16), "the range is too wide")
        return _fill_integers(p, x, generator, 0, 2**64, True)
    largest = largest_exact(x.dtype)
    smallest = -largest if x.dtype.is_floating_point else -largest - 1 if x.dtype.is_signed else 0
    last = largest if high is None else high - 1
    valid(smallest <= low <= last <= largest, "the bounds are out of order or out of range")
    return _fill_integers(p, x, generator, low, last - low + 1, last - low + 1 >= _WIDE_RANGE)


@op("random_.to", name="random", opinfos=[])
def random_below(p: PlanBuilder, x: TensorSpec, high: int, generator: GeneratorSpec | None) -> TensorSpec:
    return random_between(p, x, 0, high, generator)


@op("random_", opinfos=[], declines=random.ELSEWHERE)
def random_(p: PlanBuilder, x: TensorSpec, generator: GeneratorSpec | None) -> TensorSpec:
    return _fill_integers(p, x, generator, 0, largest_exact(x.dtype) + 1, x.itemsize == 8)
