"""What the accuracy suite's fixed cases do not show of the reduction engine and the ops around it."""

import random

import pytest
import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.reduction import distance
from flag_gems.testing.conformance import check_call

pytestmark = pytest.mark.reduction


def random_view(draw, t):
    """Up to four dims and some 40,000 elements, permuted, sliced and sometimes expanded."""
    shape = [draw.choice([1, 2, 3, 8, 17]) for _ in range(draw.randint(0, 3))]
    shape.insert(draw.randint(0, len(shape)), max(draw.randint(6000, 40000) // max(torch.Size(shape).numel(), 1), 1))
    padding = [draw.choice([0, 0, 1, 8]) if size > 3 else 0 for size in shape]
    x = t(*(size + extra for size, extra in zip(shape, padding)))[tuple(slice(extra, None) for extra in padding)]
    x = x.expand(*(3 if size == 1 and draw.random() < 0.3 else size for size in shape))
    return x.permute(draw.sample(range(x.ndim), x.ndim))


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    x = random_view(draw, Tensors(device, draw.choice([torch.bfloat16, torch.float32, torch.int8])))
    longest = max(range(x.ndim), key=x.size)
    dims = sorted({longest, *draw.sample(range(x.ndim), draw.randint(0, x.ndim - 1))})
    for each in (call("sum.dim_IntList", x, dims, seed % 2 == 0), call("min.dim", x, longest)):
        assert check_call(each).decline is None


def test_pdist_in_several_bands(device, monkeypatch):
    monkeypatch.setattr(distance, "_BAND", 40)
    t = Tensors(device, torch.float32)
    x = t(11, 7)  # a shape that no other test has planned
    assert check_call(call("_pdist_forward", x, 2.0)).decline is None
    assert check_call(call("_pdist_backward", t(55), x, 2.0, torch.pdist(x)).but(tolerance=4)).decline is None
