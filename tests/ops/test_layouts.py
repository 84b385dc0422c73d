"""Permuted and sliced operands that are large enough for the tiled and the scattered paths."""

import math

import pytest
import torch

from flag_gems.benchmark.random_operands import Draw, strided
from flag_gems.engines import scan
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


@pytest.mark.parametrize("shape", [(40, 58, 4), (3, 300, 28), (2, 3, 9004)])
def test_columns_of_bytes_in_runs_of_four(shape, device):
    x = torch.rand(shape, device=device) < 1 / shape[1]
    check(call("any.dim", x, 1), call("all.dim", ~x, 1), call("sum.dim_IntList", x, [1]), call("argmax", x.byte(), 1))


def test_strided_bytes_and_a_misaligned_line(device, monkeypatch):
    monkeypatch.setattr(scan, "_LONG", 1000)
    bits, line = torch.rand(20, 2175, device=device) < 0.001, Tensors(device, torch.float16)(20004)[1:]
    check(call("any.dim", bits[:, ::2], 1), call("sum.dim_IntList", bits[:, ::2], [1]), call("cummax", line, 0))


def test_comparing_wide_operands_that_have_no_vectors(device, enough):
    t = Tensors(device, torch.float32)
    check(call("gt.Tensor", t(enough // 64, 66)[:, 1:-1], t(128)[::2]), call("lt.Scalar", t(enough + 1)[1:], 0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_a_long_sort_transposes_strided_lines(dtype, device, enough):
    check(call("sort", Tensors(device, dtype)(4099, enough // 4099), 0, True))


@pytest.mark.parametrize("dim", [0, 1, 3])
def test_accumulating_by_index_with_several_other_dims(dim, device):
    t, shape = Tensors(device, torch.float32), [5, 6, 3, 8]
    index = t.indices(shape[dim], 150)  # enough for a level of partial sums
    taken = [*shape[:dim], 150, *shape[dim + 1 :]]
    permuted = [strided(each, t.dtype, strides_in_order(each, (1, 3, 0, 2))).make(t) for each in (shape, taken)]
    for x, values in ((t(*shape), t(*taken)), (t(*shape), permuted[1]), (permuted[0], t(*taken)), (t(*shape), t(1))):
        check(call("index_put", x, [*[None] * dim, index], values, True))
    few = t(*shape).movedim(dim, -1)[..., :3].contiguous().movedim(-1, dim)  # its memory runs along the index
    check(call("index_put", t(*shape), [*[None] * dim, index[:3]], few, True))


def test_a_loss_of_transposed_inputs(device, enough):
    t, rows = Tensors(device, torch.float16), 4 * enough // 70
    x = t(70, rows).t()
    check(call("mse_loss", x, t(rows, 70), 1), call("huber_loss", t(rows, 70), x, 1, 0.5))


def test_reducing_beside_an_expanded_dim(device, enough):
    x = Tensors(device, torch.float32)(7, 13, 1).expand(7, 13, enough // 91 + 1)
    check(call("sum.dim_IntList", x, [1]), call("max.dim", x, 0, True), call("var_mean.correction", x, [0, 1]))


@pytest.mark.parametrize("length", [3, 17, 74, 127])
def test_softmax_of_many_short_rows(length, device):
    x = Tensors(device, torch.float32)(2, 2050 if length < 17 else 33000 // length, length).transpose(0, 1)
    x[0, 0], x[1, 0, 1:], x[2, 0, -1], x[3, 0, 0] = -torch.inf, -torch.inf, torch.nan, torch.inf
    y = x[4:].log_softmax(2)
    check(call("_log_softmax", x, 2, False), call("_safe_softmax", x, 2))
    check(call("_log_softmax_backward_data", torch.randn_like(y), y, 2, x.dtype))


@pytest.mark.parametrize("length", [3, 45, 204, 300, 525])
def test_norms_of_rows_without_whole_vectors(length, device):
    t = Tensors(device, torch.float32)
    x, weight = t(70, length), t(length)
    saved = torch.native_layer_norm(x, [length], weight, weight, 1e-5)[1:]
    check(
        call("native_layer_norm", x, [length], weight, weight, 1e-5),
        call("native_layer_norm_backward", t(70, length), x, [length], *saved, weight, weight, [True] * 3),
        call("native_group_norm", x.view(7, 30, -1), t(30), t(30), 7, 30, length // 3, 10, 1e-5),
    )


@pytest.mark.parametrize("shape", [(4, 5, 16, 9), (3, 9, 5, 7), (1, 7, 11, 13)])
def test_batch_norm_of_few_channels_that_come_last(shape, device):
    t = Tensors(device, torch.float32)
    x, grad = (t(*shape).contiguous(memory_format=torch.channels_last) for _ in range(2))
    weight, mean, variance = t(shape[1]), t(shape[1]), t(shape[1]).abs() + 0.5
    saved = torch.native_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)[1:]
    for training in (True, False):
        check(call("_native_batch_norm_legit", x, weight, weight, mean, variance, training, 0.1, 1e-5))
    check(call("native_batch_norm_backward", grad, x, weight, None, None, *saved, True, 1e-5, [True] * 3))


def test_pooling_windows_too_large_to_unroll(device):
    t = Tensors(device, torch.float32)
    check(
        call("_adaptive_avg_pool2d", t(2, 3, 181, 8), [7, 7]),
        call("adaptive_max_pool2d", t(2, 3, 9, 219), [7, 7]),
        call("max_pool2d_with_indices", t(2, 3, 40, 40), [7, 7], [4, 4], [3, 3]),
    )
