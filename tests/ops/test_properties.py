"""Seeded property tests: drawn shapes, strides, dtypes and numbers, each call checked against stock."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import flag_gems
from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import FLOATS, REAL
from flag_gems.testing.conformance import check_call

# On a GPU nearly every example compiles a kernel, so there are fewer, and none is shrunk.
INTERPRETED = flag_gems.device == "cpu"
seeded = settings(
    max_examples=60 if INTERPRETED else 25,
    phases=[Phase.generate, *([Phase.shrink] if INTERPRETED else [])],
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

dtypes = st.sampled_from(REAL)
sizes = st.sampled_from([3, 1, 2, 5, 8, 16, 33, 130, 0])
numbers = st.sampled_from([2, 1, 0, -3, 16, 300, 2**40, True, 0.1, -2.5, 1.0, 7e4, math.inf])


def shapes(least_dims=0):
    return st.lists(sizes, min_size=least_dims, max_size=5).filter(lambda shape: math.prod(shape) <= 40_000)


@st.composite
def tensors(draw, shape, dtypes=dtypes, expanded=True):
    """Dims in any order in memory, each perhaps with gaps or a stride of 0, from any offset."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(draw(st.permutations(range(len(shape))))):
        spacing = draw(st.sampled_from([1, 1, 1, 1, 2, *([0] if expanded else [])]))
        strides[dim] = step * spacing
        step *= max(shape[dim] * spacing, 1)
    offset = draw(st.sampled_from([0, 0, 1, 16]))
    torch.manual_seed(draw(st.integers(0, 3)))
    return Tensors(flag_gems.device, draw(dtypes))(offset + step).as_strided(shape, strides, offset)


@st.composite
def broadcasting_to(draw, shape, dtypes=dtypes):
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return draw(tensors([draw(st.sampled_from([size, size, size, 1])) for size in kept], dtypes))


def dims_of(shape):
    return st.integers(-max(len(shape), 1), max(len(shape), 1) - 1)


def check(key, *args, **kwargs):
    outcome = check_call(call(key, *args, **kwargs))
    assert not outcome.is_valid or outcome.decline is None, f"{call(key, *args, **kwargs)}: {outcome.decline}"


@pytest.mark.pointwise
@seeded
@given(st.data(), shapes(), st.sampled_from(["neg", "exp", "relu", "gelu", "isnan", "floor", "sigmoid"]))
def test_unary(data, shape, key):
    check(key, data.draw(tensors(shape)))


@pytest.mark.pointwise
@seeded
@given(st.data(), shapes(), st.sampled_from(["add.Tensor", "sub.Tensor", "mul.Tensor", "lt.Tensor", "maximum"]))
def test_binary(data, shape, key):
    check(key, data.draw(broadcasting_to(shape)), data.draw(broadcasting_to(shape)))


@pytest.mark.pointwise
@seeded
@given(st.data(), shapes(), st.sampled_from(["add.Tensor", "mul_.Tensor", "rsub.Scalar", "ge.Scalar"]), numbers)
def test_numbers(data, shape, key, number):
    check(key, data.draw(tensors(shape, expanded=False)), number)


@pytest.mark.pointwise
@seeded
@given(st.data(), shapes())
def test_destinations(data, shape):
    out, x = data.draw(tensors(shape, expanded=False)), data.draw(tensors(shape))
    other = data.draw(broadcasting_to(shape))
    check("mul.out", x, other, out=out) if data.draw(st.booleans()) else check("add_.Tensor", out, other)


@pytest.mark.pointwise
@seeded
@given(st.data(), shapes(), dtypes)
def test_where(data, shape, dtype):
    operands = [data.draw(broadcasting_to(shape, st.just(each))) for each in (torch.bool, dtype, dtype)]
    check("where.self", *operands)


@seeded
@given(st.data(), shapes(), st.sampled_from([torch.preserve_format, torch.contiguous_format]))
def test_copies(data, shape, memory_format):
    x, floats = data.draw(tensors(shape)), st.sampled_from(FLOATS)
    check("clone", x, memory_format=memory_format)
    check("_to_copy", x, dtype=data.draw(floats), memory_format=memory_format)
    check("copy_", data.draw(tensors(shape, floats, expanded=False)), data.draw(broadcasting_to(shape)))


@seeded
@given(st.data(), shapes(), st.sampled_from(["sum.dim_IntList", "mean.dim", "amax", "argmax"]), st.booleans())
def test_reductions(data, shape, key, keepdim):
    several = st.lists(st.integers(0, max(len(shape) - 1, 0)), unique=True)
    check(key, data.draw(tensors(shape)), data.draw(dims_of(shape) if key == "argmax" else several), keepdim)


@seeded
@given(st.data(), shapes(), st.sampled_from(["_softmax", "_log_softmax"]))
def test_softmax(data, shape, key):
    check(key, data.draw(tensors(shape, st.sampled_from(FLOATS))), data.draw(dims_of(shape)), False)


@seeded
@given(st.data(), shapes(1), st.lists(st.sampled_from([1, 3, 8, 0]), min_size=1, max_size=4), st.booleans())
def test_cat(data, shape, lengths, promotes):
    dim, types = data.draw(dims_of(shape)), dtypes if promotes else st.just(data.draw(dtypes))
    at = dim % len(shape)
    check("cat", [data.draw(tensors([*shape[:at], length, *shape[at + 1 :]], types)) for length in lengths], dim)
