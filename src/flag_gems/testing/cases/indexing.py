"""Ops whose addresses come from data."""

from __future__ import annotations

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.indexing.advanced import FLAG
from flag_gems.ops.indexing.compaction import RESIZED
from flag_gems.runtime.declare import overloads
from flag_gems.testing.hooks import EXPECTED_DECLINES, NONDETERMINISTIC, Cases, cases, reference

EXPECTED_DECLINES["index"] = EXPECTED_DECLINES["index_put"] = {FLAG}
EXPECTED_DECLINES["nonzero_static"] = {RESIZED}
for _name in ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce", "put"):
    NONDETERMINISTIC.update(overloads(_name, f"{_name}_"))
NONDETERMINISTIC.add("_embedding_bag_dense_backward")


def _indices(t: Tensors, *values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device=t.device)


@cases("embedding")
def embeddings(t: Tensors) -> Cases:
    yield call("embedding", t(50, 264), t.indices(50, 3, 23))
    yield call("embedding", t(9, 1001), t.indices(9, 40).int()[::2])
    yield call("embedding", t(7, 50).t(), t.indices(50, 1, 4).expand(3, 4))
    yield call("embedding", t(5, 3), t.indices(5))
    yield call("embedding", t(5, 3), t.indices(5, 0))
    yield call("embedding", t(5), t.indices(5, 2))
    for wrong in (5, -1, 2**32):
        yield call("embedding", t(5, 3), _indices(t, 1, wrong)).but(faults=True)


@reference("embedding_dense_backward")
def _embedding_gradient(
    grad: torch.Tensor, indices: torch.Tensor, rows: int, padding: int, scale: bool
) -> torch.Tensor:
    indices = indices.reshape(-1).long()
    total = grad.new_zeros(rows, grad.shape[-1]).index_add_(0, indices, grad.reshape(len(indices), grad.shape[-1]))
    total[padding : padding + 1] = 0
    return total / torch.bincount(indices, minlength=rows).clamp(min=1)[:, None] if scale else total


@cases("embedding_backward")
def embedding_gradients(t: Tensors) -> Cases:
    key = "embedding_dense_backward"
    yield call(key, t(3, 23, 72), t.indices(50, 3, 23), 50, -1, False)
    yield call(key, t(1, 1, 5).expand(3, 9, 5), t.indices(4, 1, 9).int().expand(3, 9), 6, 2, True)
    yield call(key, t(3, 9, 1), t.indices(4, 3, 1).expand(3, 9), 6, -1, False)
    yield call(key, t(300, 40).t(), t.indices(3, 40), 3, 1, True)
    yield call(key, t(4), t.indices(3), 3, -1, False)
    yield call(key, t(0, 4), t.indices(3, 0), 3, -1, False)
    for n in (1101,) if t.on_cpu else (601, 1101, 9001, 40001, 140001):
        frequent = torch.where(t.indices(3, n) > 0, 17, t.indices(40, n))
        yield call(key, t(n, 16), frequent, 41, 3, False)


def _distinct(t: Tensors, below: int, *shape: int) -> torch.Tensor:
    """Indices that do not repeat along the last dim."""
    return torch.rand(*shape[:-1], below, device=t.device).argsort()[..., : shape[-1]]


def _whole(t: Tensors, *shape: int) -> torch.Tensor:
    """Small whole numbers, whose sums and products are exact in any order."""
    return (t.indices(2, *shape) + (t.indices(4, *shape) == 0)).to(t.dtype)


@cases("index_select")
def selections(t: Tensors) -> Cases:
    yield call("index_select", t(50, 264), 0, t.indices(50, 70))
    yield call("index_select", t(4, 9, 70)[..., 3:], 1, t.indices(9, 64).int())
    yield call("index_select", t(130, 20), 1, t.indices(20, 131))
    yield call("index_select", t(3, 4), 0, t.indices(3, 2, 2))
    for wrong in (3, -1):
        yield call("index_select", t(3, 4), 0, _indices(t, wrong)).but(faults=True)


@cases("gather")
def gathers(t: Tensors) -> Cases:
    yield call("gather", t(130, 50), 1, t.indices(50, 129, 131))
    yield call("gather", t(4, 20, 136), 1, t.indices(20, 4, 33, 1).expand(4, 33, 136))
    yield call("gather", t(7, 6).t(), 0, t.indices(6, 9, 5).int())
    for wrong in (3, -1):
        yield call("gather", t(3), 0, _indices(t, wrong)).but(faults=True)


@cases("take", "put")
def flat_accesses(t: Tensors) -> Cases:
    for x in (t(20, 30), t(30, 20).t()):
        yield call("take", x, t.indices(1200, 9, 40) - 600)
        yield call("put_", x, (_distinct(t, 600, 300) - 600).view(10, 30), t(30, 10).t())
    yield call("put_", _whole(t, 40), t.indices(40, 90), _whole(t, 90), True)
    yield call("put_", t(4), t.indices(4, 2), t(3))
    for wrong in (3, -4):
        yield call("take", t(3), _indices(t, wrong)).but(faults=True)
        yield call("put_", t(3), _indices(t, wrong), t(1)).but(faults=True)


@cases("scatter", "scatter_add")
def scatters(t: Tensors) -> Cases:
    yield call("scatter.src", t(130, 140), 1, _distinct(t, 140, 129, 131), t(130, 133))
    yield call("scatter_.value", t(9, 7).t(), 1, t.indices(9, 7, 4), 1)
    yield call("scatter_.value", t(4), 0, t.indices(4, 2), 1e10)
    yield call("scatter.value_reduce", _whole(t, 9), 0, t.indices(9, 12), 2, reduce="add")
    yield call("scatter.reduce", _whole(t, 9), 0, t.indices(9, 12), _whole(t, 12), reduce="multiply")
    yield call("scatter_add", _whole(t, 5, 40), 1, t.indices(40, 5, 70), _whole(t, 5, 70))
    yield call("scatter_add_", _whole(t, 20, 264), 0, t.indices(20, 70, 1).expand(70, 264), _whole(t, 70, 264))
    for key in ("scatter.src", "scatter_add"):
        for wrong in (3, -1):
            yield call(key, t(3), 0, _indices(t, wrong), t(1)).but(faults=True)


@cases("scatter_reduce", "index_reduce")
def reductions(t: Tensors) -> Cases:
    for i, reduce in enumerate(("prod", "mean", "amax", "amin", "sum")):
        x, source = _whole(t, 30, 5), _whole(t, 60, 5)
        yield call("scatter_reduce.two", x, 0, t.indices(30, 60, 5), source, reduce, include_self=i % 2 == 0)
        yield call("index_reduce", x, 0, t.indices(30, 60), source, reduce, include_self=i % 2 == 1)
    edges = t.special()
    for reduce in ("amax", "amin"):
        some = edges[edges != 0]
        every = torch.arange(len(some) ** 2, device=t.device)
        table = (-some if t.dtype.is_signed else some).repeat(len(some))  # with a NaN whose sign is set
        yield call("scatter_reduce.two", table, 0, every, some.repeat_interleave(len(some)), reduce)
        pairs = torch.arange(len(edges), device=t.device) // 2
        yield call("scatter_reduce.two", edges.flip(0), 0, pairs, edges[edges != 0].repeat(2), reduce)
        yield call("index_reduce", t(3), 0, _indices(t, 3), t(1), reduce).but(faults=True)


@cases("index_add", "index_copy", "index_fill")
def slice_updates(t: Tensors) -> Cases:
    yield call("index_add_", _whole(t, 20, 264), 0, t.indices(20, 70), _whole(t, 70, 264))
    for table in (_whole(t, 21 * 325 + 1)[1:].view(21, 325), _whole(t, 21, 330)[:, 3:-2]):  # rows that split pairs
        yield call("index_add_", table, 0, torch.arange(63, device=t.device) % 21, _whole(t, 63, 325))
    yield call("index_add_", _whole(t, 20, 12, 24), 0, t.indices(20, 60), _whole(t, 60, 24, 12).transpose(1, 2))
    yield call("index_add", _whole(t, 9, 6).t(), 1, t.indices(9, 11).int(), _whole(t, 6, 11), alpha=2)
    yield call("index_copy_", t(2, 4, 50, 64), 2, _distinct(t, 50, 33), t(2, 33, 4, 64).transpose(1, 2))
    yield call("index_add", t().cpu(), 0, _indices(t, 0), t())  # on a GPU, an error
    yield call("index_copy", t(5, 3), 1, _indices(t, 2), t(5, 1))
    yield call("index_fill_.int_Scalar", t(80, 264), 0, t.indices(160, 70) - 80, 1)
    for value in (t.of(torch.bool)(), t().cpu(), t(1)):
        yield call("index_fill.int_Tensor", t(6, 5).t(), 1, t.indices(6, 3), value)
    for key, wrong in (("index_add", -1), ("index_add", 3), ("index_copy", -1), ("index_copy", 3)):
        yield call(key, t(3, 2), 0, _indices(t, wrong), t(1, 2)).but(faults=True)
    yield call("index_fill.int_Scalar", t(3), 0, _indices(t, -4), 1).but(faults=True)


@cases("index")
def subscripts(t: Tensors) -> Cases:
    x = t(6, 5, 4, 3)
    rows, cols = t.indices(8, 7, 1) - 4, t.indices(3, 2)
    for table in (x, x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)):
        for indices in ([rows], [None, rows, cols], [rows, None, cols], [None, None, rows.int(), cols.int()]):
            yield call("index.Tensor", table, indices)
    yield call("index.Tensor", x, [None, t.indices(5, 4, 2).t()])
    yield call("index.Tensor", x, [t.indices(6).cpu(), cols])
    yield call("index.Tensor", x, [t.indices(6, 0)])
    yield call("index.Tensor", t(50, 264), [t.indices(50, 70)])
    yield call("index.Tensor", x, [t.indices(6, 2), t.indices(5, 3)])
    mask = t.of(torch.bool)
    for indices in ([mask(6, 5)], [None, mask(4, 5).t()], [mask(6).cpu()], [rows.cpu(), None, cols], [mask(5)]):
        yield call("index.Tensor", x, indices)
    yield call("index.Tensor", x, [mask(6, 5) & False, None, t.indices(3, 1)])
    yield call("index.Tensor", x, [mask(6) | True, mask(5) | True])
    for wrong in (6, -7):
        yield call("index.Tensor", x, [_indices(t, wrong)]).but(faults=True)


@cases("index_put")
def assignments(t: Tensors) -> Cases:
    key, mask = "_index_put_impl_", t.of(torch.bool)
    yield call(key, t(80, 264), [_distinct(t, 80, 70) - 80], t(70, 264))
    yield call(key, t(6, 5, 4), [_distinct(t, 6, 3)[:, None], None, _distinct(t, 4, 2)], t(2, 5))
    yield call(key, t(6, 5), [None, t.indices(5, 3)], t().cpu())
    yield call(key, t(20, 72), [t.indices(20, 150)], t(150, 72), True)
    yield call(key, t(3, 9, 4), [None, t.indices(9, 30), t.indices(4, 30)], t(3, 30), True)
    yield call(key, _whole(t, 9), [t.indices(9, 20)], _whole(t).cpu(), True)
    for accumulate in (False, True):
        yield call(key, t(6, 5, 4), [mask(6, 5)], t(4), accumulate)
        yield call(key, t(6, 5, 4), [None, mask(5)], t(6, 1, 1), accumulate)
        yield call(key, t(6, 5), [mask(6, 5)], t().cpu(), accumulate)
        chosen = mask(6, 5)
        for count in (int(chosen.sum()), 31):
            yield call(key, t(6, 5, 4), [chosen], t(count, 4), accumulate)
        yield call(key, t(6, 5, 4), [chosen.cpu()], t(4), accumulate)
        yield call(key, t(6, 5, 4), [_distinct(t, 6, 3, 1)[:1].cpu(), None, mask(4)], t(5), accumulate)
        yield call(key, t(3), [_indices(t, 3)], t(1), accumulate).but(faults=True)
    yield call(key, t(6, 5), [mask(5)], t())
    yield call(key, t(6, 5), [t.indices(6, 2)], t(3))


def _stretch_counts(mask: torch.Tensor) -> torch.Tensor:
    """For masks of up to two million elements."""
    return torch.stack([each.sum() for each in (mask.flatten() != 0).split(1024)]).int()


reference("flag_gems::_count_stretches")(_stretch_counts)
reference("flag_gems::_nonzero_into")(lambda x, counts, size: x.nonzero())
reference("flag_gems::_select_into")(lambda x, mask, counts, size: x.masked_select(mask))


@cases("nonzero", "nonzero_static")
def nonzeros(t: Tensors) -> Cases:
    x = t(50, 3, 21) * t.of(torch.bool)(50, 3, 21)
    for each in (x, x.transpose(0, 2), t.special(), t(), t(0, 3), torch.zeros_like(x)):
        yield call("nonzero", each)
        yield call("nonzero_static", each, size=1400, fill_value=-3)
    yield call("flag_gems::_count_stretches", x)
    yield call("flag_gems::_nonzero_into", x, _stretch_counts(x), int(x.count_nonzero()))
    if not t.on_cpu:
        yield call("nonzero", t(3001, 3500) * t.of(torch.bool)(3001, 3500))


@cases("masked_select", "masked_scatter")
def masked(t: Tensors) -> Cases:
    bools = t.of(torch.bool)
    x, mask = t(50, 48), bools(50, 48)
    for a, b in ((x, mask), (t(48, 50).t(), bools(50, 1)), (t(4), bools(3, 4)), (t(), bools()), (t(3), bools(4))):
        yield call("masked_select", a, b)
        yield call("masked_scatter", a, b, t(60, 40).t())
    yield call("flag_gems::_select_into", x, mask, _stretch_counts(mask), int(mask.sum()))
    yield call("masked_scatter_", t(3), torch.ones_like(bools(3)), t(2)).but(faults=True)


@reference("flag_gems::_positions_of_runs")
def _positions(ends: torch.Tensor, size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.repeat_interleave(ends.diff(prepend=ends.new_zeros(1))).to(dtype)


@cases("repeat_interleave")
def runs(t: Tensors) -> Cases:
    repeats = t.indices(4, 700).to(t.dtype)
    for each in (repeats, repeats[:9:2], repeats[:0], repeats[:3] * 0, repeats - 1):
        yield call("repeat_interleave.Tensor", each)
    total = int(repeats.sum())
    yield call("repeat_interleave.Tensor", repeats, output_size=total)
    yield call("repeat_interleave.Tensor", repeats, output_size=total + 1).but(faults=True)
    yield call("flag_gems::_positions_of_runs", repeats.cumsum(0), total, t.dtype)


@cases("embedding_bag_backward")
def bag_gradients(t: Tensors) -> Cases:
    weight, grad, indices, offsets = t(11, 1032), t(4, 1032), t.indices(11, 20), _indices(t, 0, 3, 3, 12)
    bags = torch.repeat_interleave(_indices(t, 3, 0, 9, 8))
    for mode, weights, padding in ((0, None, -1), (0, t(20), 2), (1, None, 2), (2, None, -1)):
        _, _, sizes, winners = torch.ops.aten._embedding_bag(weight, indices, offsets, False, mode, padding_idx=padding)
        by_frequency = mode == 1 and not t.on_cpu  # stock's CPU kernel looks up the wrong counts
        arguments = (grad, indices, bags, sizes, winners, 11, by_frequency, mode, weights, padding)
        yield call("_embedding_bag_dense_backward", *arguments).but(tolerance=2)
    if t.dtype is not torch.bfloat16:
        yield call("_embedding_bag_per_sample_weights_backward", grad, weight, indices, offsets, bags, 0, 2)
