"""Norms and variances of constant data and of data with a large mean, through each kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

import flag_gems

aten = torch.ops.aten
EPS = 1e-5


def layer(x):
    return aten.native_layer_norm(x, x.shape[1:], None, None, EPS)


def group(x):
    return aten.native_group_norm(x, None, None, *x.shape, 1, EPS)


def batch(x):
    return aten.native_batch_norm(x, None, None, None, None, True, 0.1, EPS)


PATHS = {
    "layer_rowwise": (layer, (2, 768), (1,)),
    "layer_ragged": (layer, (2, 1001), (1,)),
    "layer_long_rowwise": (layer, (1, 16001), (1,)),
    "layer_split": (layer, (1, 33001), (1,)),
    "group_rowwise": (group, (2, 5, 200), (1, 2)),
    "group_single_pass": (group, (1, 3, 1501), (1, 2)),
    "batch_per_channel": (batch, (7, 2, 49), (0, 2)),
    "batch_single_pass": (batch, (3, 1, 1000), (0, 2)),
    "batch_split": (batch, (333, 3), (0,)),
}
paths = pytest.mark.parametrize("norm, shape, dims", PATHS.values(), ids=PATHS)
CONSTANTS = [(torch.float32, 100.1), (torch.float32, -1e9), (torch.float64, 1e30 / 7), (torch.float16, 60001.0)]


@paths
@pytest.mark.parametrize("dtype, value", [*CONSTANTS, (torch.float32, torch.finfo().min), (torch.bfloat16, -1e9)])
def test_constant_data_normalises_to_zero(norm, shape, dims, dtype, value, device):
    x = torch.full(shape, value, dtype=dtype, device=device)
    with flag_gems.enable(policy="strict"):
        y, mean, rstd = norm(x)
    assert not y.any()
    assert (mean == x.flatten()[0]).all()
    torch.testing.assert_close(rstd, torch.full_like(rstd, EPS**-0.5))


@paths
@pytest.mark.parametrize("mean, noise, first", [(-1e9, 0, -1e9), (1e4, 1, 1e4), (0, 1, 1e4)])
def test_values_and_gradients_match_float64(norm, shape, dims, mean, noise, first, device):
    torch.manual_seed(0)
    x, dy = mean + noise * torch.randn(shape, device=device), torch.randn(shape, device=device)
    x.view(-1)[0] = first
    wide = x.double().requires_grad_()
    variance, average = torch.var_mean(wide, dims, correction=0, keepdim=True)
    expected = (wide - average) / (variance + EPS).sqrt()
    with flag_gems.enable(policy="strict"):
        y = norm(x.requires_grad_())[0]
        (dx,) = torch.autograd.grad(y, x, dy)
    atol = 1e-3 if mean and noise else 2e-6  # a float32 mean of 1e4 is rounded by up to 5e-4
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=atol)
    (expected_dx,) = torch.autograd.grad(expected, wide, dy.double())
    torch.testing.assert_close(dx.double(), expected_dx, rtol=1e-5, atol=atol * expected_dx.abs().max().item())


def test_instance_norm_of_constant_images(device):
    x = torch.full((2, 3, 10, 10), -1e9, device=device)
    mean, variance = torch.zeros(3, device=device), torch.zeros(3, device=device)
    with flag_gems.enable(policy="strict"):
        y = F.instance_norm(x, mean, variance, momentum=1.0)
    assert not y.any() and not variance.any()
    torch.testing.assert_close(mean, x[0, :, 0, 0])


@pytest.mark.parametrize("shape, dim", [((2, 1000), 1), ((1, 9001), 1), ((700, 16), 0)])
@pytest.mark.parametrize("dtype, value", [*CONSTANTS, (torch.float32, torch.finfo().min)])
def test_variance_of_constant_data_is_zero(shape, dim, dtype, value, device):
    x = torch.full(shape, value, dtype=dtype, device=device)
    with flag_gems.enable(policy="strict"):
        (variance, mean), deviation = torch.var_mean(x, dim), x.std(dim)
    assert not variance.any() and not deviation.any() and (mean == x[0, 0]).all()


@pytest.mark.parametrize("length", [2, 5000])
@pytest.mark.parametrize("function", [torch.var_mean, torch.std_mean, torch.var])
def test_variance_with_infinities_and_overflow(function, length, device):
    inf, nan = math.inf, math.nan
    x = torch.ones(6, length, device=device)
    x[:, 0] = torch.tensor([1, inf, -inf, inf, nan, 3e38])
    x[:, -1] = torch.tensor([inf, 1, -inf, -inf, 1, -3e38])
    with flag_gems.enable(policy="strict"):
        result = function(x, 1)
    spread = result if function is torch.var else result[0]
    torch.testing.assert_close(spread.cpu(), torch.tensor([nan] * 5 + [inf]), equal_nan=True)
    if function is not torch.var:
        torch.testing.assert_close(result[1][:5].cpu(), torch.tensor([inf, inf, -inf, nan, nan]), equal_nan=True)
        assert result[1][5].abs() < 1e32  # 0, to within the rounding of 3e38
