"""Recognises functions that apply RoPE, from their arguments and results alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.rope.reference import rotate
from flag_gems.models.functions import required_arguments
from flag_gems.models.recognition.calls import Call, Kind, verdict
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.specimen import Specimen, specimen_of
from flag_gems.models.recognition.tracing import Example, Trace, agree

_NO_MATCH = "it is no rotation that we know"
# A rotation uses one of these to put its pairs together.
JOINING = frozenset({"cat", "concat", "concatenate", "stack", "view_as_complex", "roll", "flip", "empty_like"})
_SIZES = {"b": 3, "s": 5, "h": 2, "1": 1, "3": 3}
# The leading dims of q and k (batch, token, head), and those that the tables may then have.
# M-RoPE has three tables in one: for time, height and width.
_LAYOUTS = {
    "bhs": ("bs", "s", "b1s", "11s", "1s", "3bs"),
    "bsh": ("bs", "s", "bs1", "1s1", "s1", "1s"),
    "sh": ("s", "s1"),
}


class Rotation(NamedTuple):
    """The function's tensors are q, perhaps k, then the tables, and perhaps positions. It returns q and k rotated."""

    count: int  # type: ignore[assignment]  # 1 or 2: q, or q and k
    layout: str  # a key of _LAYOUTS
    table_layout: str
    tables: str  # "cos_sin", "sin_cos", or one "complex" table
    columns: str  # a table has one for each "feature" or "pair", or only its "first_half" counts, one for each pair
    pairing: str  # of `fused.rope.rotate`
    reverses: bool  # by the negative angle
    indexed: bool  # the last tensor holds each token's row of the tables
    dtype: torch.dtype  # of the results
    contiguous: bool  # the results are, and do not follow their inputs' strides
    sections: tuple[int, ...] = ()  # the numbers of pairs that take their angles from each of M-RoPE's tables in turn


def by_token(x: Tensor, layout: str) -> Tensor:
    """q or k as (batch, token, head, feature)."""
    return x.transpose(1, 2) if layout == "bhs" else x[None] if layout == "sh" else x


def angles(rotation: Rotation, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """cos and sin, as (batch or 1, token, column)."""
    tables = tensors[rotation.count : len(tensors) - rotation.indexed]
    if rotation.indexed:
        tables = [each[tensors[-1]] for each in tables]
    if rotation.tables == "complex":
        tables = list(torch.view_as_real(tables[0]).unbind(-1))
    if rotation.sections:
        parts = [each.split(rotation.sections * 2, -1) for each in tables]
        tables = [torch.cat([part[i % 3] for i, part in enumerate(each)], -1) for each in parts]
    elif rotation.table_layout != "bs":
        tokens = tables[0].shape[rotation.table_layout.index("s")]
        tables = [
            each.reshape(each.shape[0] if rotation.table_layout[0] == "b" else 1, tokens, each.shape[-1])
            for each in tables
        ]
    if rotation.columns == "first_half":
        tables = [each[..., : each.shape[-1] // 2] for each in tables]
    cos, sin = tables[::-1] if rotation.tables == "sin_cos" else tables
    return cos, -sin if rotation.reverses else sin


def _formulas(found: Trace, like: Rotation) -> Iterator[Rotation]:
    size, width = found.inputs[0].shape[-1], found.inputs[like.count].shape[-1]
    orders = ("complex",) if found.inputs[like.count].is_complex() else ("cos_sin", "sin_cos")
    for reverses, tables, pairing, columns in itertools.product(
        (False, True), orders, ("halves", "interleaved", "deinterleaves"), ("feature", "pair", "first_half")
    ):
        if 2 * width <= size if columns == "pair" else width % 2 == 0 and width <= size:
            yield like._replace(tables=tables, columns=columns, pairing=pairing, reverses=reverses)


def _match_layout(specimen: Specimen, call: Call, kinds: list[Kind], like: Rotation) -> Rotation | None:
    dims = [like.layout] * like.count + [like.table_layout] * (len(kinds) - like.count)
    examples = [
        Example((*map(_SIZES.__getitem__, each), kind.width), kind.dtype, kind.transposed and each == like.layout)
        for each, kind in zip(dims, kinds)
    ]
    if like.indexed:
        examples[like.count : -1] = [Example((11, each.width), each.dtype) for each in kinds[like.count : -1]]
        examples[-1] = Example((_SIZES["b"], _SIZES["s"]), torch.int64)
    remaining = iter(examples)
    found = call.trace(specimen, lambda kind: next(remaining))
    if found.kinks:
        raise Unrecognised(f"it uses {found.kinks[0].name}")
    results, seen = (each if like.count == 2 else (each,) for each in (found.result, found.seen))
    if not isinstance(results, tuple) or len(results) != like.count or not all(isinstance(x, Tensor) for x in results):
        return None
    if [each.shape for each in results] != [each.shape for each in found.inputs[: like.count]]:
        return None
    for rotation in _formulas(found, like) if seen[0].dtype == seen[-1].dtype else ():
        options = (*angles(rotation, found.inputs), rotation.pairing, rotation.columns == "feature", False)
        expected = rotate(
            by_token(found.inputs[0], like.layout),
            by_token(found.inputs[like.count - 1], like.layout),
            *options,
            torch.float64,
            False,
        )
        if all(agree(by_token(each, like.layout), value) for each, value in zip(results, expected)):
            return rotation._replace(dtype=seen[0].dtype, contiguous=seen[0].is_contiguous())
    return None


def match_rotation(specimen: Specimen, call: Call) -> tuple[Rotation, ...]:
    """One for each layout in which the function is a rotation. The real sizes choose among them."""
    kinds = call.kinds
    indexed = bool(kinds) and not (kinds[-1].dtype.is_floating_point or kinds[-1].dtype.is_complex)
    tables = 1 if any(each.dtype.is_complex for each in kinds) else 2
    count = len(kinds) - tables - indexed
    if count not in (1, 2) or kinds[0][:3] != kinds[count - 1][:3] or kinds[count] != kinds[count + tables - 1]:
        raise Unrecognised(_NO_MATCH)
    matches, reason = [], _NO_MATCH
    sections = next((tuple(each) for each in (*call.args, *call.kwargs.values()) if isinstance(each, list)), ())
    if sections and (2 * sum(sections) != kinds[count].width or tables == 1):
        raise Unrecognised(_NO_MATCH)
    for layout, table_layouts in _LAYOUTS.items():
        for table_layout in table_layouts if len(layout) + 1 == kinds[0].ndim else ():
            fits = (table_layout, kinds[count].ndim, kinds[-1].ndim) == ("bs", 2, 2)
            fits = fits if indexed else len(table_layout) + 1 == kinds[count].ndim
            if fits and bool(sections) == (table_layout == "3bs"):
                like = Rotation(count, layout, table_layout, "", "", "", False, indexed, torch.float32, False, sections)
                try:
                    matches.append(_match_layout(specimen, call, kinds, like))
                except Unrecognised as why:
                    reason = reason if str(why).startswith("tracing") else str(why)
    if not any(matches):
        raise Unrecognised(reason)
    return tuple(filter(None, matches))


def _usual_calls(count: int, may_be_complex: bool) -> Iterator[tuple[Any, ...]]:
    for rank, table_rank, width in [(4, 3, 16), (4, 3, 8), (4, 2, 16), (4, 2, 8), (3, 2, 16), (4, 4, 16), (4, 4, 8)]:
        x, table = Kind(torch.float32, rank, 16), Kind(torch.float32, table_rank, width)
        turn = table._replace(dtype=torch.complex64)
        calls: list[Any] = [(x, x, table, table), (x, table, table), (x, x, turn), (x, turn), (x, (table, table))]
        calls += [(x, x, table, table, Kind(torch.int64, 2, 1)), (x, x, (table, table))]
        calls += [(x, x, table, table, [2, 3, 3])]
        yield from [
            each for each in calls if len(each) == count and (turn not in each or (may_be_complex and width == 8))
        ]


def plain_function(value: Any) -> Any:
    """The `kernels` package, if it is installed, wraps some of transformers' functions in modules."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        cells = dict(zip(type(value).forward.__code__.co_freevars, type(value).forward.__closure__ or ()))
        return cells["func"].cell_contents if "func" in cells else value
    return value


def rotation_of(function: Any) -> Rotation | str | None:
    """What it computes in one of the usual calls, why that is no rotation, or None if it is nothing like one."""
    function = plain_function(function)
    if not isinstance(function, FunctionType) or not 1 < required_arguments(function) < 6:
        return None
    specimen = specimen_of(function)
    if not specimen.words & JOINING:
        return None
    reasons = []
    for args in _usual_calls(required_arguments(function), bool(specimen.words & {"view_as_real", "imag"})):
        found = verdict(match_rotation, specimen, Call(args))
        if not isinstance(found, str):
            return found[0]
        reasons.append(found)
    is_named_so = any(word in function.__name__.lower() for word in ("rotary", "rope"))
    return next((each for each in reasons if each != _NO_MATCH), _NO_MATCH) if is_named_so else None
