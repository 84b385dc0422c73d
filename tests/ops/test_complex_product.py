"""`mul` is the one op with complex kernels, so the accuracy suite has no complex dtypes to run it in."""

import itertools
import math

import pytest
import torch

import flag_gems
from flag_gems.harness.calls import call
from flag_gems.testing import opinfo, suite
from flag_gems.testing.conformance import check_call

pytestmark = pytest.mark.mul
COMPLEX = [torch.complex64, torch.complex128]


def assert_runs_in_triton(case):
    outcome = check_call(case)
    assert outcome.decline is None or outcome.is_rejected, f"{case}: {outcome.decline}"


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_opinfo_samples(dtype, device):
    op = suite.all_ops()["mul"]
    samples = list(opinfo.opinfo_calls(["mul"], op.keys, device, dtype, None))
    assert samples
    for each in (*samples, *suite.other_forms(op, samples[3])):
        assert_runs_in_triton(each)


@pytest.mark.parametrize("other", [torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex128], ids=str)
def test_promotes_as_stock_does(other, device):
    for mine, theirs in itertools.product([(), (5,)], repeat=2):
        x = torch.randn(mine, dtype=torch.complex64, device=device)
        assert_runs_in_triton(call("mul.Tensor", x, (3 * torch.randn(theirs, device=device)).to(other)))


def test_infinities_and_nans(device):
    parts = torch.tensor([0.0, -2.0, math.inf, math.nan], device=device)
    values = torch.view_as_complex(torch.cartesian_prod(parts, parts))
    for other in (values, parts):
        x, y = values[:, None], other
        with flag_gems.only_enable(include=["mul"], policy="strict"):
            ours = x * y
        a, b, c, d = x.real, x.imag, y.real, y.imag if y.is_complex() else torch.zeros_like(y)
        expected = torch.stack([a * c - b * d, a * d + b * c], -1)
        torch.testing.assert_close(torch.view_as_real(ours), expected, equal_nan=True)


def test_a_rotary_embedding_and_its_gradient(device):
    """The backward pass multiplies by a conjugate view."""
    x, turns = torch.randn(2, 5, 3, 8, 2, device=device), torch.randn(5, 1, 8, dtype=torch.complex64, device=device)

    def both_ways():
        y = torch.view_as_real(torch.view_as_complex(x.requires_grad_()) * turns)
        return y, *torch.autograd.grad(y, x, x)

    expected = both_ways()
    flag_gems.reset_stats()
    with flag_gems.only_enable(include=["mul"], policy="strict"):
        ours = both_ways()
    torch.testing.assert_close(ours, expected)
    assert flag_gems.stats()["mul.Tensor"].triton == 2


def test_other_ops_and_numbers_go_to_stock(device):
    x = torch.randn(5, dtype=torch.complex64, device=device)
    assert check_call(call("add.Tensor", x, x)).decline == "dtype complex64"
    assert check_call(call("mul.Tensor", x, 2j)).decline == "a complex or unsigned 64-bit number"
    assert check_call(call("mul.Scalar", x, 2j)).decline == "a complex or unsigned 64-bit number"
