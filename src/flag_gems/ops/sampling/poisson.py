"""Poisson variates: by inversion for small rates, and by Hoermann's transformed rejection (PTRS) for the others."""

from __future__ import annotations

import triton
import triton.language as tl

from flag_gems.engines import elementwise, random
from flag_gems.engines.layout import cdiv
from flag_gems.engines.maths import convert, libdevice
from flag_gems.engines.random_kernels import philox, resolve, uniform_doubles
from flag_gems.runtime.declare import op
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import GeneratorSpec, Opaque, TensorSpec

_BLOCK = 256
_SMALL_RATE = tl.constexpr(10.0)
_MOST_TRIES = tl.constexpr(64)  # a try fails at most one time in four


@triton.jit
def _by_inversion(rate, u):
    count, term = tl.zeros_like(rate), libdevice.exp(-rate)
    left = u - term
    while tl.max(((left > 0) & (term > 1e-30)).to(tl.int32)) > 0:
        goes_on = (left > 0) & (term > 1e-30)
        count += goes_on.to(count.dtype)
        term = tl.where(goes_on, term * rate / count, term)
        left -= tl.where(goes_on, term, 0.0)
    return count


@triton.jit
def _try_rejection(rate, u, v):
    b = 0.931 + 2.53 * tl.sqrt(rate)
    a = -0.059 + 0.02483 * b
    edge = 0.5 - tl.abs(u - 0.5)
    count = tl.floor((2 * a / edge + b) * (u - 0.5) + rate + 0.43)
    is_squeezed = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
    height = libdevice.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b))
    is_under = height <= count * libdevice.log(rate) - rate - libdevice.lgamma(count + 1)
    return count, is_squeezed | ((count >= 0) & ((edge >= 0.013) | (v <= edge)) & is_under)


@triton.jit(debug=True)
def gems_poisson(out, rates, n, state, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rate = convert(tl.load(rates + index, index < n, 0), tl.float64)
    tl.device_assert(rate >= 0, "a Poisson rate is negative")
    seed, block = resolve(state)
    is_open = rate >= _SMALL_RATE
    count = _by_inversion(tl.where(is_open, 0.0, rate), uniform_doubles(*philox(seed, block, index))[0])
    tries = 0
    while (tries < _MOST_TRIES) & (tl.max(is_open.to(tl.int32)) > 0):
        u, v = uniform_doubles(*philox(seed, block + tl.cast(tries, tl.uint64), index))
        candidate, is_accepted = _try_rejection(rate, u, v)
        count = tl.where(is_open & is_accepted, candidate, count)
        is_open &= ~is_accepted
        tries += 1
    tl.store(out + index, convert(tl.where(is_open, rate, count), out.dtype.element_ty), index < n)


@op("poisson", dtypes=FLOATS, declines="everything under the default policy, since the numbers are not stock's")
def poisson(p: PlanBuilder, rates: TensorSpec, generator: GeneratorSpec | None) -> TensorSpec:
    p.prefer_stock(random.OTHER_NUMBERS)
    out = p.output(rates.shape, rates.dtype)
    state = random.reserve(p, generator, 4 * _MOST_TRIES.value)
    source = elementwise.contiguous(p, rates)
    p.launch(
        gems_poisson, cdiv(out.numel, _BLOCK), out=out, rates=source, n=Opaque(out.numel), state=state, BLOCK=_BLOCK
    )
    return out
