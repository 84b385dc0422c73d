"""`grid_sample` of more images than its scratch holds at a time."""

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.ops.spatial import grid_sampling


@pytest.mark.grid_sample
def test_images_in_several_launches(device, monkeypatch):
    x, grid, grad = (torch.randn(shape, device=device) for shape in ((5, 8, 3, 5), (5, 11, 4, 2), (5, 8, 11, 4)))
    monkeypatch.setattr(grid_sampling, "_MOST_SCRATCH", 2 * x[0].numel())

    def both_ways():
        y = F.grid_sample(x.requires_grad_(), grid.requires_grad_(), align_corners=False)
        return y, *torch.autograd.grad(y, (x, grid), grad)

    expected = both_ways()
    with flag_gems.only_enable(include=["grid_sample", "grid_sample_backward"], policy="strict"):
        torch.testing.assert_close(both_ways(), expected, rtol=1e-4, atol=1e-4)
