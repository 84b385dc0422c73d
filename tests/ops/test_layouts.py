"""Permuted and sliced operands that are large enough for the tiled and the scattered paths."""

import math

import pytest
import torch

from flag_gems.benchmark.random_operands import Draw, strided
from flag_gems.engines.layout import strides_in_order
from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.conformance import check_call


@pytest.fixture
def enough(device):
    """Elements for a transposition to be tiled."""
    return 17000 if device == "cpu" else 600000


def check(*calls):
    for each in calls:
        assert check_call(each).decline is None


@pytest.mark.parametrize("seed", range(8))
def test_permuted_operands(seed, device, enough):
    draw, t = Draw(seed), Tensors(device, torch.bfloat16)
    shape = [draw.choice([2, 3, 4, 8, 13]) for _ in range(draw.randint(1, 3))]
    shape.insert(draw.randint(0, len(shape)), enough // math.prod(shape) + 1)
    x = strided(shape, t.dtype, strides_in_order(shape, draw.sample(range(len(shape)), len(shape)))).make(t)
    other, dim = draw.beside(shape, torch.float32).make(t), draw.randrange(len(shape))
    once_each = torch.randperm(shape[dim], device=device)
    check(
        call("add.out", x, other, out=t(*shape)),
        call("cat", [x, x.flip(dim)], dim),
        call("index_select", x, dim, once_each),
        call("index_add_", x, dim, once_each, t(*shape)),
    )


def test_ops_along_a_dim_of_a_transposed_input(device, enough):
    t = Tensors(device, torch.float32)
    x = t(3, enough // 45 + 1, 45).permute(2, 0, 1)
    check(call("sum.dim_IntList", x, [1]), call("cumsum", x, 1), call("_softmax", x, 1, False))


def test_columns_without_vectors(device, enough):
    t = Tensors(device, torch.float32)
    for x in (t(2, enough // 70, 35), t(5, enough // 15, 3), t(enough // 600, 75, 9)[..., ::2]):
        check(call("sum.dim_IntList", x, [1]), call("argmax", x, 1), call("_softmax", x, 1, False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_a_long_sort_transposes_strided_lines(dtype, device, enough):
    check(call("sort", Tensors(device, dtype)(4099, enough // 4099), 0, True))
