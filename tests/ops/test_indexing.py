"""What the accuracy suite does not reach: deterministic mode, several merges, wide offsets, and compiled variants."""

import pytest
import torch

import flag_gems
from flag_gems.engines import layout
from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.indexing import index_sort
from flag_gems.runtime.backend import get_backend_state
from flag_gems.testing import suite
from flag_gems.testing.conformance import check_call

pytestmark = pytest.mark.indexing


@pytest.fixture
def t(device):
    torch.manual_seed(0)
    return Tensors(device, torch.float32)


def test_deterministic_assignments_keep_the_last_value(t, deterministic):
    index, values = t.indices(7, 150), t(150, 5)
    expected = torch.zeros(9, 5)
    for row, value in zip(index.tolist(), values.cpu()):
        expected[row] = value
    x = values.new_zeros(9, 5)
    with flag_gems.use_gems(policy="strict"):
        results = [
            x.index_copy(0, index, values),
            x.index_put((index,), values),
            x.scatter(0, index[:, None].expand(150, 5), values),
        ]
    assert all(torch.equal(each.cpu(), expected) for each in results)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod"])
def test_deterministic_reductions_repeat(t, deterministic, reduce):
    if reduce == "prod" and not t.on_cpu:
        pytest.skip("stock raises")
    n = 100 if t.on_cpu else 100000
    x, index, values = t(5, 2), t.indices(4, n, 2), 1 + t(n, 2) / n
    with flag_gems.use_gems(policy="strict"):
        first, second = (x.scatter_reduce(0, index, values, reduce) for _ in range(2))
    assert torch.equal(first, second)
    exact = x.cpu().double().scatter_reduce(0, index.cpu(), values.cpu().double(), reduce)
    torch.testing.assert_close(first.cpu().double(), exact, rtol=2e-3, atol=1e-5)  # 25,000 float32 factors


@pytest.mark.parametrize("limit", ["_RUN", "_MOST_TO_COUNT"])
def test_ordering_of_many_rows(limit, t, monkeypatch, replanned):
    monkeypatch.setattr(index_sort, limit, 32)
    index = torch.where(t.indices(2, 1100) == 0, 5, t.indices(300, 1100))
    outcome = check_call(call("embedding_dense_backward", t(1100, 4), index, 300, 7, True))
    assert outcome.is_valid and outcome.decline is None


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["cat", "roll", "gather", "index_add", "masked_scatter", "embedding_backward"])
def test_wide_offsets(name, monkeypatch, replanned):
    monkeypatch.setattr(layout, "_NARROW_LIMIT", 0)
    for each in suite.own_calls(suite.all_ops()[name], "cpu", torch.float32):
        if all(tensor.numel() < 5000 for tensor in each.tensors):
            check_call(each)


@pytest.mark.gpu
def test_offsets_past_two_billion(device):
    x = torch.zeros(2**19 + 8, 4096, dtype=torch.int16, device=device)
    index = torch.tensor([len(x) - 1, 3], dtype=torch.int32, device=device)
    rows = torch.arange(1, 8193, dtype=torch.int16, device=device).view(2, 4096)
    with flag_gems.use_gems(policy="strict"):
        x.index_add_(0, index, rows)
        results = [x.index_select(0, index), x.flip(0)[[0, -4]], torch.cat((x, rows))[index]]
        positions = x.nonzero()
    assert all(torch.equal(each, rows) for each in results)
    assert torch.equal(positions[[0, -1]].cpu(), torch.tensor([[3, 0], [len(x) - 1, 4095]]))


def test_a_growing_cache_compiles_few_variants(t):
    kernels = get_backend_state().driver.kernels
    inputs = [(t(1, 2, length, 16), t(1, 1, 2, 16).transpose(1, 2)) for length in range(1, 40)]
    before = len(kernels)
    with flag_gems.use_gems(policy="strict"):
        for pieces in inputs:
            torch.cat(pieces, 2)
    assert len(kernels) - before <= 2


def test_masks_and_cpu_indices_run_our_kernels_unless_stock_is_preferred(t):
    x, mask = t(6, 5, 4, grad=True), t(6, 5) > 0

    def run():
        y = x.clone()
        y[mask] = x[mask].flip(0) * 2
        return y[torch.tensor([4, 0])], *torch.autograd.grad(y.square().sum(), x)

    expected = run()
    with flag_gems.use_gems(policy="strict"):
        torch.testing.assert_close(run(), expected)
    assert all(flag_gems.stats()[key].triton for key in ("index.Tensor", "_index_put_impl_"))
    flag_gems.reset_stats()
    with flag_gems.use_gems():
        x[mask]
    assert not flag_gems.stats()["index.Tensor"].triton
