"""Which operands of a call must not share memory. Addresses are not in a plan's key, so each replay checks them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from flag_gems.runtime.planning.operands import TensorSpec
from flag_gems.runtime.planning.plan import Extent, Overlap
from flag_gems.runtime.planning.schema import Role, Schema


def _occupies_device_memory(operand: Any) -> bool:
    return type(operand) is TensorSpec and operand.numel > 0 and not operand.on_host


def _same_layout(a: TensorSpec, b: TensorSpec) -> bool:
    return a.shape == b.shape and a.itemsize == b.itemsize and a.has_strides(b.strides)


def pairs(schema: Schema, arguments: list[Any], elementwise: bool, interleaved: tuple[Any, ...]) -> list[Overlap]:
    """For an op that writes single tensors: each of them with every other tensor."""
    found: list[tuple[Any, Any]] = []
    for position in schema.written:
        for other_position, other in enumerate(arguments):
            if schema.roles[other_position] not in (Role.TENSOR, Role.TENSORS):
                continue
            if other_position == position or (other_position < position and other_position in schema.written):
                continue
            found += [(arguments[position], each) for each in (other if type(other) is list else [other])]
    return [
        Overlap(
            a.operand_index,
            a.extent * a.itemsize,
            b.operand_index,
            b.extent * b.itemsize,
            elementwise and _same_layout(a, b),
        )
        for a, b in found
        if type(a) is TensorSpec and a.numel and _occupies_device_memory(b)
        if a not in interleaved or b not in interleaved
    ]


def extents(schema: Schema, arguments: list[Any], elementwise: bool) -> list[Extent]:
    """For an op that writes a list, where pairs would be too many: every tensor, with the written ones first."""
    destinations = next(arguments[position] for position in schema.written if type(arguments[position]) is list)
    found = []
    for position, argument in enumerate(arguments):
        if schema.roles[position] not in (Role.TENSOR, Role.TENSORS):
            continue
        is_list = type(argument) is list
        for i, each in enumerate(argument if is_list else [argument]):
            if _occupies_device_memory(each):
                may_coincide = elementwise and is_list and _same_layout(each, destinations[i])
                group = (destinations[i] if may_coincide else each).operand_index
                found.append(Extent(each.operand_index, each.extent * each.itemsize, position in schema.written, group))
    return sorted(found, key=lambda each: not each.is_written)


class ExtentCheck:
    """Sorts a call's extents by address, and sweeps over them. native/overlaps.h does the same."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = extents
        self._addresses_in = itemgetter(*[each.operand_index for each in extents])
        self._last_disjoint = None  # an optimizer passes the same tensors on every step

    def overlap(self, values: list[Any]) -> bool:
        addresses = self._addresses_in(values)
        if addresses == self._last_disjoint:
            return False
        end_of_any = end_of_written = 0
        previous = None
        for address, group, _, size, is_written in sorted(
            [(values[index], group, i, size, written) for i, (index, size, written, group) in enumerate(self._extents)]
        ):
            if (address, group) == previous:
                continue
            if address < (end_of_any if is_written else end_of_written):
                return True
            previous, end_of_any = (address, group), max(end_of_any, address + size)
            if is_written:
                end_of_written = address + size
        self._last_disjoint = addresses
        return False
