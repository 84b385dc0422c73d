"""Sorting and selection."""

from __future__ import annotations

import torch

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import Cases, cases, comparison


def awkward(t: Tensors, *shape: int) -> torch.Tensor:
    """Many ties, among the dtype's edge cases."""
    special = t.special()
    return special[t.indices(len(special), *shape)]


def _assert_equal(a: torch.Tensor, b: torch.Tensor, what: str) -> None:
    assert ((a == b) | (a.isnan() & b.isnan())).all(), f"{what} differ"


def _assert_first_in_order(
    x: torch.Tensor, dim: int, descending: bool, values: torch.Tensor, indices: torch.Tensor
) -> None:
    """Stock leaves the order of ties open. Ours is that of a stable sort."""
    expected = x.cpu().sort(dim=dim, descending=descending, stable=True)
    if x.ndim:
        expected = [each.narrow(dim, 0, values.shape[dim]) for each in expected]  # type: ignore[assignment]
    _assert_equal(indices.cpu(), expected[1], "the indices")
    _assert_equal(values.cpu(), expected[0], "the values")
    numbers = ~expected[0].isnan()
    assert compare.same_bits(values.cpu()[numbers], expected[0][numbers]), "the signs of zeros differ"


@comparison("sort", "sort.values", "sort.stable", "sort.values_stable")
def same_order(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    *_, dim, descending = call.arguments[: call.schema.inputs]
    _assert_first_in_order(call.arguments[0], dim, descending, *ours)


@comparison("topk", "topk.values")
def same_choice(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    x, k, dim, largest = call.arguments[:4]
    if k:
        _assert_first_in_order(x, dim, largest, *ours)
        _assert_equal(ours[0].sort(dim).values, stock[0].sort(dim).values, "stock's values and ours")


@cases("sort")
def sorts(t: Tensors) -> Cases:
    for descending in (False, True):
        yield call("sort.stable", awkward(t, 21, 29), stable=True, descending=descending)
        yield call("sort.stable", awkward(t, 4999) if descending else t(9001), stable=True, descending=descending)
    yield call("sort", t(9, 2048))
    yield call("sort", t(3, 30, 5), 1)
    if not t.on_cpu:
        yield call("sort", t(3, 150001))
        yield call("sort", t(3, 600001), 1, True)
        yield call("sort", t(60, 30001))
        yield call("sort", awkward(t, 3, 9001, 13), 1, True)
    for x in (t(), t(0, 3), t(3, 0)):
        yield call("sort", x)
    yield call("sort", t(3), 1)


@cases("topk")
def choices(t: Tensors) -> Cases:
    rising = torch.arange(20001, device=t.device).to(t.dtype)
    yield call("topk", torch.stack([t(20001), rising]), 50)
    yield call("topk", awkward(t, 20001), 50, 0, False)
    yield call("topk", t(1).expand(4001), 7)
    yield call("topk", t(2, 2100, 2), 3, 1)
    yield call("topk", awkward(t, 281, 60), 4, 1, True, False)
    yield call("topk", t(4999), 1500)
    yield call("topk", awkward(t, 17001, 2), 1025, 0, False)
    if not t.on_cpu:
        yield call("topk", t(5, 300001), 50)
        yield call("topk", awkward(t, 5, 300001), 20001)
    for x, k in ((t(), 1), (t(0, 3), 2), (t(2, 3), 0), (t(2, 3), 4)):
        yield call("topk", x, k)


@comparison(
    *("kthvalue", "kthvalue.values", "median.dim", "median.dim_values", "nanmedian.dim", "nanmedian.dim_values", "mode")
)
def same_value(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    """Any index of the value will do: stock's own depends on the device, and on a GPU on timing."""
    x, *_, dim, _ = call.arguments[: call.schema.inputs]
    values, indices = ours
    if call.key != "mode" or x.is_cpu or not x.numel():
        _assert_equal(values, stock[0], "the values")
    else:  # stock's GPU kernel returns any of the most frequent values
        counts = [(x == (each if each.ndim == x.ndim else each.unsqueeze(dim))).sum(dim) for each in (values, stock[0])]
        _assert_equal(counts[0], counts[1], "the values' frequencies")
    if x.numel():
        kept = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        _assert_equal(x.gather(dim, kept).view(values.shape), values, "the values and what their indices point to")


@cases("kthvalue", "median", "nanmedian")
def order_statistics(t: Tensors) -> Cases:
    long = t(17001)
    for x, dim in ((t(5, 300), 1), (awkward(t, 2, 30, 3), 1), (awkward(t, 9, 2), 1), (long, 0), (t(), 0), (t(3, 0), 1)):
        yield call("kthvalue", x, max(x.shape[dim] // 3, 1) if x.ndim else 1, dim, True)
        yield from (call(key, x, dim) for key in ("median.dim", "nanmedian.dim"))
    yield call("median.dim", t(2, 700), 1)
    for x in (t(9, 40)[:, :30], awkward(t, 100), t(1).expand(3)):
        yield from (call(key, x) for key in ("median", "nanmedian"))


@cases("mode")
def modes(t: Tensors) -> Cases:
    small = t.of(torch.uint8)
    for x, dim in ((small(5, 30), 1), (small(3, 5, 4), 1), (small(4500), 0), (small(), 0), (small(3, 0), 1)):
        yield call("mode", x.to(t.dtype), dim)


@cases("searchsorted", "bucketize")
def searches(t: Tensors) -> Cases:
    table, queries = t(3, 200).sort().values, t(3, 700)
    for right in (False, True):
        yield call("searchsorted.Tensor", table, queries, right=right, out_int32=right)
        yield call("bucketize.Tensor", t.special(), t.special().sort().values, right=right)
    yield call("searchsorted.Tensor", table[0], t.of(torch.float32)(9, 7).t(), side="right")
    yield call("searchsorted.Tensor", queries, table, sorter=queries.argsort())
    yield call("searchsorted.Tensor", queries, table, sorter=queries.argsort() + 700).but(faults=True)
    yield call("searchsorted.Tensor", t(0), t(4))
    yield call("searchsorted.Tensor", table, t(2, 4))
    yield from (call("searchsorted.Scalar", table[0], 0.5), call("bucketize.Scalar", 1, table[0]))


@cases("isin")
def memberships(t: Tensors) -> Cases:
    elements = torch.cat([t(700), t.special()])
    for invert in (False, True):
        yield call("isin.Tensor_Tensor", elements, elements[::20], invert=invert)
        yield call("isin.Tensor_Tensor", elements, elements[::3], invert=invert)
        yield call("isin.Tensor_Scalar", elements, 2, invert=invert)
        yield call("isin.Scalar_Tensor", 2, elements, invert=invert)
    yield from (call("isin.Tensor_Tensor", t(4, 3).t(), tests) for tests in (t(), t(0)))
    for count in (9, 10, 300):  # numbers that the tensor's dtype rounds or wraps
        for number, value in ((2**32, 0), (0.1, 0.1)):
            yield call("isin.Scalar_Tensor", number, torch.full([count], value, device=t.device).to(t.dtype))


@cases("unique", "unique_consecutive")
def sets(t: Tensors) -> Cases:
    x = t.of(torch.bool)(40, 5).to(t.dtype)
    for inverse, counts in ((False, False), (True, False), (True, True)):
        for each in (t.of(torch.uint8)(30, 9).to(t.dtype).t(), t(), t(0, 3)):
            yield call("_unique2", each, True, inverse, counts)
            yield call("unique_consecutive", each, inverse, counts)
        yield call("_unique", x, True, inverse)
        for dim in (0, 1):
            yield call("unique_dim", x, dim, True, inverse, counts)
            yield call("unique_consecutive", x[:, :2], inverse, counts, dim)
