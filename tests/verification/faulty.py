"""Deliberately wrong kernels, put in the place of real ones."""

import contextlib
import os
import signal
import time

import triton
import triton.language as tl

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import schema_for
from flag_gems.runtime.declines import supported
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation, split_key

BLOCK = 256


@triton.jit
def gems_spoil(x, start, end, factor, offset, BLOCK: tl.constexpr):
    at = start + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < end).to(tl.float32) * factor + offset
    tl.store(x + at, value.to(x.dtype.element_ty), at < end)


@triton.jit
def gems_stray(x):
    tl.store(x + (1 << 44), tl.load(x))


@triton.jit
def gems_crash(x):
    os.kill(os.getpid(), signal.SIGKILL)


@triton.jit
def gems_hang(x):
    time.sleep(600)


@contextlib.contextmanager
def planned_by(key, planner):
    best = get_backend_state().planners(key)[0]  # perhaps an architecture's, which ours has to outrank
    first = next(each for each in REGISTRY.implementations(*split_key(key)) if each.fn is best)
    REGISTRY.add(*split_key(key), Implementation("faulty", planner, first.vendors, first.archs))
    try:
        yield
    finally:
        REGISTRY.remove(*split_key(key), "faulty")


def followed_by(key, launch, argument=None):
    """The real plan for `key`, and then `launch(p, tensor)` on its first result, or on that argument."""
    get_backend_state().load()
    real, schema = get_backend_state().planners(key)[-1], schema_for(key)
    position = schema.written[0] if argument is None and schema.in_place or not schema.returns else argument

    def planner(p, *arguments):
        result = real(p, *arguments)
        target = result if position is None else arguments[position]
        while isinstance(target, (tuple, list)):
            target = target[0]
        supported(target.numel, "nothing to spoil")
        launch(p, target)
        return result

    return planned_by(key, planner)


def spoiled(key, factor=1.0, offset=0.0, last=None, argument=None):
    """A kernel that scales and shifts the memory of its result, or only the `last` elements of that."""

    def launch(p, x):
        start = max(x.extent - last, 0) if last else 0
        p.launch(gems_spoil, triton.cdiv(x.extent - start, BLOCK), x, start, x.extent, factor, offset, BLOCK=BLOCK)

    return followed_by(key, launch, argument)


def running(key, kernel):
    """`gems_crash` and `gems_hang` run only in the interpreter."""
    return followed_by(key, lambda p, x: p.launch(kernel, 1, x))
