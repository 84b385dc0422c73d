"""Advanced indexing: `x[indices]` and `x[indices] = values`."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import broadcast_shape, elementwise_strides, like_strides
from flag_gems.ops.indexing import gather_scatter
from flag_gems.ops.indexing.addressing import IndexedAccess, Lookup
from flag_gems.ops.indexing.compaction import nonzero
from flag_gems.ops.indexing.scatter_strategy import assign, combine, start_from
from flag_gems.runtime.declare import op, schema_for
from flag_gems.runtime.declines import NotOurs, supported, valid
from flag_gems.runtime.dispatch.direct import kernel_for
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FP8, INDICES, REAL, compute_type
from flag_gems.runtime.planning.handover import HandOver, takes_over
from flag_gems.runtime.planning.operands import Number, TensorSpec, contiguous_strides

Indices = list[TensorSpec | None]

_READS = ("index.Tensor", "index.Tensor_out")
_WRITES = ("_index_put_impl_", "index_put_", "index_put")

FLAG = "a 0-dim mask"
_DECLINES = f"{FLAG}; under the default policy, CPU indices and masks that have to be counted"


def _first_dims(x: TensorSpec, indices: Indices) -> list[int]:
    """The dim of `x` at which each index begins. A mask takes as many dims as it has."""
    firsts = [0]
    for each in indices:
        first = firsts[-1]
        if each is not None and each.dtype is torch.bool:
            supported(each.shape, FLAG)
            valid(each.shape == x.shape[first : first + each.ndim], "the mask has the wrong shape")
            firsts.append(first + each.ndim)
        else:
            valid(each is None or each.dtype in INDICES, "an index must be int32, int64 or bool")
            firsts.append(first + 1)
    valid(firsts.pop() <= x.ndim, "too many indices")
    return firsts


def _require_positions(p: PlanBuilder, x: TensorSpec, indices: Indices) -> None:
    """A mask's count decides a shape, and a CPU index has to be copied. No plan can do either."""
    if any(each is not None and (each.dtype is torch.bool or (each.on_host and each.shape)) for each in indices):
        if x.on_host:
            raise NotOurs("an operand is on the CPU")
        _first_dims(x, indices)
        p.prefer_stock("stock prepares masks and CPU indices without Python")
        raise HandOver("a mask, or an index on the CPU")


def _access(p: PlanBuilder, x: TensorSpec, indices: Indices) -> IndexedAccess:
    """The indices broadcast together. Their dims replace the indexed dims if adjacent, and else come first."""
    _require_positions(p, x, indices)
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    valid(given and len(indices) <= x.ndim, "no index, or too many")
    valid(all(each.dtype in INDICES for each in given.values()), "an index must be int32, int64 or bool")
    common = broadcast_shape([each.shape for each in given.values()])
    valid(0 in common or all(x.shape[dim] for dim in given), "an index into an empty dim")
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    kept = [dim for dim in range(x.ndim) if dim not in given]
    shape = (*[x.shape[dim] for dim in kept[:first]], *common, *[x.shape[dim] for dim in kept[first:]])
    after = len(kept) - first
    lookups = []
    for dim, each in given.items():
        if each.on_host and not each.shape:
            number, each = p.number(each), p.empty((), each.dtype)
            elementwise.fill(p, each, number)
        each = each.expand(common)
        lookups.append(Lookup(each.as_strided(common + (1,) * after, each.strides + (0,) * after), dim))
    return IndexedAccess(shape, [*kept[:first], *[None] * len(common), *kept[first:]], lookups, wraps=True)


def _as_stock_reshapes(index: TensorSpec, before: int, after: int) -> TensorSpec:
    """`index.reshape` with dims of size 1 added on both sides. Their strides decide ties between the other dims."""
    shape = (1,) * before + index.shape + (1,) * after
    strides = [0] * before + [*index.strides] + [0] * after
    step = index.strides[-1] if index.shape else 1
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            strides[dim] = step
        step = strides[dim] * shape[dim]
    return index.as_strided(shape, strides)


def _result_strides(p: PlanBuilder, x: TensorSpec, access: IndexedAccess) -> tuple[int, ...]:
    """Stock treats the table and the indices as the inputs of an elementwise op."""
    table = x.as_strided(access.shape, [0 if dim is None else x.strides[dim] for dim in access.dims])
    rank = access.dims.count(None)
    before = len(access.shape) - access.lookups[0].positions.ndim
    indices = []
    for lookup in access.lookups:
        index = lookup.positions.as_strided(lookup.positions.shape[:rank], lookup.positions.strides[:rank])
        if index.dtype is torch.int32:  # stock converts it to int64
            index = index.as_strided(index.shape, like_strides(index))
        indices.append(_as_stock_reshapes(index, before, len(access.shape) - before - rank))
    if p.stock.copies_unlike_indices and any(each.strides != indices[0].strides for each in indices):
        contiguous = contiguous_strides(indices[0].shape)
        indices = [each if each.is_contiguous() else each.as_strided(each.shape, contiguous) for each in indices]
    return elementwise_strides(access.shape, [table, *indices])


@op(*_READS, dtypes=(*REAL, *FP8), opinfos=["__getitem__"], declines=_DECLINES)
def index(p: PlanBuilder, x: TensorSpec, indices: Indices) -> TensorSpec:
    access = _access(p, x, indices)
    out = p.output(access.shape, x.dtype, _result_strides(p, x, access), any_layout=True)
    gather_scatter.gather(p, access, out, x)
    return out


@triton.jit
def _put_where(x, mask, value, ADDS: tl.constexpr):
    if ADDS:
        value += x
    return tl.where(mask, value, x)


def _put_by_mask(
    p: PlanBuilder, x: TensorSpec, indices: Indices, values: TensorSpec | Number, adds: bool
) -> TensorSpec | None:
    """One mask with broadcast values is a `where`. It needs no count, and so no host synchronisation."""
    first, mask = next((dim, each) for dim, each in zip(_first_dims(x, indices), indices) if each is not None)
    last = first + mask.ndim
    after = x.ndim - last
    if isinstance(values, TensorSpec):
        if values.ndim > after and values.shape[-after - 1] != 1:
            return None
        strides = values.expand((*x.shape[:first], 1, *x.shape[last:])).strides
        values = values.as_strided(x.shape, (*strides[:first], *[0] * mask.ndim, *strides[first + 1 :]))
    out = p.output(x.shape, x.dtype, like_strides(x), any_layout=True)
    mask = mask.as_strided(mask.shape + (1,) * after, mask.strides + (0,) * after)
    wide = (x.dtype, torch.int32 if x.dtype is torch.bool else compute_type(x.dtype))
    inputs, casts = (x, mask, values, adds), [wide, (None, None), wide, (None, None)]
    elementwise.map_elements(p, _put_where, (out,), inputs, label="index_put", casts=casts)
    return out


@op(*_WRITES, opinfos=["index_put", "__getitem__"], declines=_DECLINES)
def index_put(
    p: PlanBuilder, x: TensorSpec, indices: Indices, values: TensorSpec, accumulate: bool = False, unsafe: bool = False
) -> TensorSpec:
    valid(values.dtype is x.dtype, "the values have another dtype")
    source = p.number(values) if values.on_host else values
    given = [each for each in indices if each is not None]
    if len(given) == 1 and given[0].dtype is torch.bool and not given[0].on_host:
        if out := _put_by_mask(p, x, indices, source, accumulate):
            return out
    access = _access(p, x, indices)
    values.expand(access.shape)  # declines values that do not broadcast
    out = start_from(p, x, like_strides(x))
    if accumulate:
        combine(p, access, out, source, "sum", repeatable=True)
    else:
        assign(p, access, out, source)
    return out


@takes_over(*_READS, *_WRITES)
def _by_positions(key: str, x: torch.Tensor, indices: list[torch.Tensor | None], *others: Any) -> torch.Tensor:
    """The same call, with each mask replaced by the coordinates at which it holds, and every index on the device."""
    positions: list[torch.Tensor | None] = []
    for each in indices:
        if each is not None and each.dtype is torch.bool:
            positions += nonzero(each.to(x.device)).unbind(1)
        else:
            positions.append(None if each is None else each.to(x.device))
    args, kwargs = schema_for(key).unbind((x, positions, *others))
    return kernel_for(key)(*args, **kwargs)
