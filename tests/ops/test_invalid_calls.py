"""Calls that one of stock's kernels rejects, or answers unlike another, must reach stock."""

import contextlib

import pytest
import torch

import flag_gems

aten = torch.ops.aten

CALLS = {
    "smooth_l1_loss_backward": lambda x, n: aten.smooth_l1_loss_backward(x, x, x, 0, -1.0),
    "smooth_l1_loss_backward of integers": lambda x, n: aten.smooth_l1_loss_backward(x, n, x, 0, 1.0),
    "huber_loss_backward": lambda x, n: aten.huber_loss_backward(x, x, x, 0, -1.0),
    "lerp.Scalar": lambda x, n: torch.lerp(x, x, 1e300),
    "bitwise_and.Tensor_out": lambda x, n: torch.bitwise_and(n, n, out=x),
    "bitwise_left_shift.Tensor_out": lambda x, n: torch.bitwise_left_shift(n, n, out=x),
    "gcd.out": lambda x, n: torch.gcd(n, n, out=x),
}


@pytest.mark.parametrize("name", CALLS)
def test_goes_to_stock(name, device):
    x, n = torch.ones(4, device=device), torch.ones(4, dtype=torch.int32, device=device)
    with flag_gems.enable(policy="triton"), contextlib.suppress(RuntimeError):
        flag_gems.reset_stats()
        CALLS[name](x, n)
    counts = flag_gems.stats()[name.split()[0]]
    assert counts.triton == 0 and counts.reasons
