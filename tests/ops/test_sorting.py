"""The methods for long lines, forced onto lines that are short enough to interpret, and as chosen for long ones."""

import pytest
import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.sorting import radix_sort, sort, topk
from flag_gems.runtime.backend import get_backend_state
from flag_gems.testing.cases.sorting import awkward
from flag_gems.testing.conformance import check_call

RADIX = {"sort_long": {"by_radix": True}}
SPLITS = {"sort_long": {"by_radix": False}, "sort_merge": {"searches_ahead": True}}


def check(*arguments, **options):
    outcome = check_call(call(*arguments, **options))
    assert outcome.is_valid and outcome.decline is None


def mixed(t, *shape):
    """Half of them ties and edge cases."""
    return torch.where(t.indices(2, *shape) == 0, awkward(t, *shape), t(*shape))


@pytest.mark.sort
@pytest.mark.parametrize(
    ("forced", "dtype", "descending"),
    [
        (RADIX, torch.float32, True),
        (RADIX, torch.bfloat16, False),
        (RADIX, torch.int8, True),
        (RADIX, torch.bool, True),
        (SPLITS, torch.int64, True),
    ],
)
def test_forced_sort(forced, dtype, descending, device, monkeypatch, replanned):
    monkeypatch.setattr(radix_sort, "_MOST_GROUPS", 2)
    with get_backend_state().tuning.trying(forced):
        check("sort.stable", mixed(Tensors(device, dtype), 2, 4500), stable=True, descending=descending)


@pytest.mark.sort
def test_radix_sort_of_transposed_lines(device, monkeypatch, replanned):
    monkeypatch.setattr(sort, "is_worth_tiling", lambda p, numel: True)
    with get_backend_state().tuning.trying(RADIX):
        check("topk", mixed(Tensors(device, torch.float16), 4500, 2), 4400, 0)


@pytest.mark.topk
@pytest.mark.parametrize(("dtype", "largest"), [(torch.float32, True), (torch.bfloat16, False)])
def test_topk_by_counting(dtype, largest, device, monkeypatch, replanned):
    monkeypatch.setattr(topk, "_MOST_TO_SORT", 0)
    monkeypatch.setattr(topk, "MOST_KEPT", 0)
    check("topk", mixed(Tensors(device, dtype), 2, 4500), 1100, 1, largest)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8, torch.float64])
def test_long_lines(dtype, device):
    t = Tensors(device, dtype)
    for x, dim in ((mixed(t, 2500001), 0), (mixed(t, 600001, 3), 0), (t(1).expand(3, 600000), 1)):
        for descending in (False, True):
            check("sort.stable", x, stable=True, dim=dim, descending=descending)
            check("topk", x, 100001, dim, descending)
        check("kthvalue", x, 500000, dim)
        check("nanmedian.dim", x, dim)
        check("median.dim", x, dim)
