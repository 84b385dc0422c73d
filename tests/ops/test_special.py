"""Special functions for which stock's float64 result is too coarse to be the reference."""

import mpmath
import pytest
import torch

import flag_gems


def upper_gamma(a, x):
    return mpmath.gammainc(a, x, mpmath.inf, regularized=True)


def assert_close_to(exact, name, *inputs, atol=0.0):
    with flag_gems.only_enable(include=[name], policy="strict"):
        ours = getattr(torch.ops.aten, name)(*inputs)
    with mpmath.workdps(40):
        expected = [float(exact(*each)) for each in zip(*(each.tolist() for each in inputs))]
    torch.testing.assert_close(ours, ours.new_tensor(expected), rtol=1e-12, atol=atol)


def test_airy_ai(device):
    x = torch.linspace(-14, 14, 40, dtype=torch.float64, device=device)
    assert_close_to(mpmath.airyai, "special_airy_ai", x[x > 0])
    assert_close_to(mpmath.airyai, "special_airy_ai", x[x < 0], atol=1e-14)


@pytest.mark.parametrize("name, exact", [("igamma", lambda a, x: 1 - upper_gamma(a, x)), ("igammac", upper_gamma)])
def test_incomplete_gamma(name, exact, device):
    a = torch.logspace(-6, 4.7, 24, dtype=torch.float64, device=device)
    deviations = torch.tensor([-2.5, 0.001, 3.0], device=device).repeat(8)
    assert_close_to(exact, name, a, (a + deviations * a.sqrt()).abs())


@pytest.mark.special_zeta
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zeta_of_infinity_is_stocks(dtype, device):
    q = torch.tensor([0.5, 1, 2, 30], dtype=dtype, device=device)
    with flag_gems.only_enable(include=["special_zeta"], policy="strict"):
        ours = torch.special.zeta(torch.full_like(q, torch.inf), q)
    torch.testing.assert_close(ours, q.new_tensor([torch.inf, 1, torch.nan, torch.nan]), equal_nan=True)
