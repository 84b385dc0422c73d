"""Indexing, sorting and resizing where stock's behaviour is easy to miss: NaN, odd layouts and refused calls."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.harness.calls import call
from flag_gems.ops.spatial import nonfinite_gradients
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.devices.capabilities import CUDA_STOCK
from flag_gems.testing.conformance import check_call

pytestmark = pytest.mark.indexing


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_unique_with_nan(unique, device):
    vector = torch.tensor([1, 1, math.nan, 1, 0], device=device)
    matrix = torch.stack((vector, vector.flip(0), vector, torch.ones_like(vector)))
    for x, dim in ((vector, None), (vector, 0), (matrix, 0), (matrix, 1)):
        expected = unique(x, dim=dim, return_inverse=True, return_counts=True)
        with flag_gems.use_gems(policy="triton"):
            actual = unique(x, dim=dim, return_inverse=True, return_counts=True)
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("accumulate", [False, True])
def test_put_in_deterministic_mode(accumulate, device, deterministic):
    x, index = torch.zeros(4, device=device), torch.tensor([1, 1, 2], device=device)
    outcome = check_call(call("put_", x, index, torch.ones(3, device=device), accumulate))
    assert outcome.is_valid == (accumulate and device == "cpu")


def test_deterministic_mode_refuses_what_cuda_refuses(device, deterministic, monkeypatch, replanned):
    monkeypatch.setattr(get_backend_state().driver, "stock", CUDA_STOCK)
    x, index = torch.ones(1, 1, 4, 4, device=device), torch.zeros(1, 1, 4, 4, dtype=torch.int64, device=device)
    for each in (
        call("put_", x, index, x.clone(), True),
        call("scatter_reduce.two", x, 2, index, x, "prod"),
        call("median.dim", x, 2),
        call("_adaptive_avg_pool2d_backward", x, x),
        call("reflection_pad2d_backward", x, x, [0, 0, 0, 0]),
        call("upsample_bilinear2d_backward", x, [4, 4], [1, 1, 2, 2], False),
    ):
        assert check_call(each).decline == "stock has no deterministic kernel", each


def test_invalid_calls_raise(device):
    x, index = torch.ones(4, 3, device=device), torch.arange(4, device=device)
    for each in (
        call("fill_.Tensor", x[0, :1].expand(8), x.sum()),
        call("normal.float_Tensor", 1e39, x),
        call("logspace.out", 1, 2, 1, 1e39, out=x.new_empty(1)),
        call("_embedding_bag_dense_backward", x, index, index.int(), index, index, 5, False, 0, None),
    ):
        assert not check_call(each).is_valid, each
    check_call(call("rrelu_with_noise", x, x[:2], 0.1, 0.4, False))  # only some of stock's kernels check the noise


def test_unbatched_max_pool3d_stays_channels_last(device):
    x = torch.randn(4, 5, 6, 3, device=device).permute(3, 0, 1, 2)
    outcome = check_call(call("max_pool3d_with_indices", x, [1, 2, 2]))
    assert outcome.is_valid and outcome.decline is None


def test_index_has_stocks_strides(device):
    rng = random.Random(0)

    def odd(shape, dtype):
        strides, step = [0] * len(shape), rng.choice([1, 2])
        for dim in rng.sample(range(len(shape)), len(shape)):
            strides[dim] = step if rng.random() < 0.85 else 0
            step *= shape[dim] * rng.choice([1, 1, 2])
        return torch.zeros(step, dtype=dtype, device=device).as_strided(shape, strides)

    samples = [(torch.zeros(6, device=device).as_strided((1, 3, 2), (3, 1, 3)), [None, odd([2], torch.int64)])]
    for _ in range(150):
        x = odd(rng.choices([1, 2, 3], k=rng.randint(2, 4)), torch.float32)
        common = rng.choices([1, 2, 3], k=rng.randint(1, 2))
        indices = [odd(common, rng.choice([torch.int64, torch.int32])) for _ in range(rng.randint(1, 2))]
        indices += [None] * (x.ndim - len(indices))
        samples.append((x, rng.sample(indices, len(indices))))
    expected = [torch.ops.aten.index.Tensor(*each) for each in samples]
    with flag_gems.use_gems(policy="strict"):
        actual = [torch.ops.aten.index.Tensor(*each) for each in samples]
    for a, b in zip(actual, expected):
        assert all(ours == stock for size, ours, stock in zip(a.shape, a.stride(), b.stride()) if size > 1)


@pytest.mark.parametrize("by_flag", [False, True])
@pytest.mark.parametrize(
    "mode, antialias, dims",
    [
        ("nearest", False, 2),
        ("linear", False, 1),
        ("bilinear", False, 2),
        ("trilinear", False, 3),
        ("bicubic", False, 2),
        ("bilinear", True, 2),
        ("bicubic", True, 2),
    ],
)
def test_nonfinite_upsampling_gradients_reach_stocks_pixels(
    mode, antialias, dims, by_flag, device, monkeypatch, replanned
):
    monkeypatch.setattr(nonfinite_gradients, "_ALWAYS_READ", 0 if by_flag else 2**30)
    # Ratios of 1/2 and 1, whose coordinates are exact. At a border and along the kept axis, some weights are 0.
    sizes, lengths = (4, 5, 2)[:dims], (8, 5, 4)[:dims]
    x = torch.ones(1, 5, *sizes, device=device, requires_grad=True)
    dy = torch.ones(1, 5, *lengths, device=device)
    for channel, (pixel, value) in enumerate([(0, math.nan), (0, math.inf), (-1, -math.inf), (7, math.nan)]):
        dy[0, channel].view(-1)[pixel] = value
    y = F.interpolate(x, lengths, mode=mode, antialias=antialias)
    expected = torch.autograd.grad(y, x, dy, retain_graph=True)
    with flag_gems.use_gems(policy="strict"):
        actual = torch.autograd.grad(y, x, dy)
    torch.testing.assert_close(actual, expected, equal_nan=True)
