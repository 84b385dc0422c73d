"""The foreach forms of pointwise ops, of `copy_` and of `zero_`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from flag_gems.engines.elementwise import as_bits, identity
from flag_gems.engines.foreach import check_lists, map_lists
from flag_gems.engines.pointwise import POINTWISE, Applied, Pointwise, pointwise_output, rule
from flag_gems.engines.promotion import Operand
from flag_gems.ops.pointwise import arithmetic, powers
from flag_gems.runtime.backend import import_tree
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FP8, NUMERIC, REAL, compute_type
from flag_gems.runtime.planning.operands import Number, TensorSpec, contiguous_strides
from flag_gems.runtime.planning.schema import Role, Schema


def _declare(name: str, *rules: Pointwise) -> None:
    """`_foreach_<name>`, by the rule that takes as many arguments as the overload has."""
    by_arity = {len(each.is_parameter): replace(each, exact_numbers=True) for each in rules}
    # A shortcut would make the plan depend on every number of a list.
    for_number_lists = {arity: replace(each, shortcut=None) for arity, each in by_arity.items()}

    def planner(p: PlanBuilder, *args: Any) -> list[TensorSpec]:
        listed = [type(each) is list for each in args]
        lists = [each for each in args if type(each) is list]
        check_lists(*lists)
        valid(not any(type(each) is TensorSpec and each.shape for each in args), "the scalar must be a 0-d tensor")
        valid(name != "add" or type(args[1]) is not TensorSpec or not args[1].on_host, "the addend is on the CPU")
        chosen = (for_number_lists if type(lists[-1][0]) is Number else by_arity)[len(args)]
        jobs = []
        for i in range(len(lists[0])):
            applied = chosen.apply(p, [each[i] if is_list else each for each, is_list in zip(args, listed)])
            strides = None if listed[0] else contiguous_strides(lists[0][i].shape)  # as in `2 ** x`
            out = pointwise_output(p, applied.inputs[: len(args)], applied.result, chosen.casts, strides)
            jobs.append((out, applied))
        map_lists(p, jobs, listed, f"foreach_{name}")
        if p.schema.in_place:
            p.bump_versions(args[0])
        return [out for out, _ in jobs]

    def is_covered(schema: Schema) -> bool:  # addcmul and addcdiv also take their numbers in a CPU tensor
        return not (len(schema.roles) == 4 and schema.roles[-1] is Role.TENSOR)

    keys = overloads(f"_foreach_{name}", f"_foreach_{name}_", where=is_covered)
    # The unary ops differ only in their functions, which have their own tests.
    opinfos: list[str] | None = [] if list(by_arity) == [1] and name not in ("sqrt", "neg") else None
    options: dict[str, Any] = dict(opinfos=opinfos, declines="an addend on the CPU" if name == "add" else "")
    op(*keys, name=f"_foreach_{name}", dtypes=rules[0].accepted, checks_own_dtypes=True, **options)(planner)


@rule()
@triton.jit
def _plus(x, y):
    if x.dtype == tl.int1:
        return x | y
    else:
        return x + y


def _no_bools(common: torch.dtype, x: Operand, y: Operand) -> None:
    valid(torch.bool not in (x.dtype, y.dtype), "bools cannot be subtracted")


@rule(dtypes=NUMERIC, check=_no_bools)
@triton.jit
def _minus(x, y):
    return x - y


import_tree("flag_gems.ops.pointwise")


def _bound_fits(common: torch.dtype, x: Operand, bound: Operand) -> None:
    valid(not isinstance(bound, Number) or bound.fits(compute_type(common)), "the bound overflows")


_AS_DECLARED = """abs acos addcdiv addcmul asin atan ceil cos cosh div erf erfc exp expm1 floor frac lerp lgamma log
log10 log1p log2 mul neg reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""
for _name in _AS_DECLARED.split():
    _declare(_name, POINTWISE[_name])
for _name, _like in dict(clamp_min="maximum", maximum="maximum", clamp_max="minimum", minimum="minimum").items():
    _declare(_name, replace(POINTWISE[_like], dtypes=NUMERIC, check=_bound_fits))
_declare("add", arithmetic.add, _plus)
_declare("sub", arithmetic.sub, _minus)
_declare("pow", powers.power)


def _destinations(p: PlanBuilder, tensors: list[TensorSpec]) -> list[TensorSpec]:
    p.elementwise = True
    p.bump_versions(tensors)
    return [p.output(each.shape, each.dtype, any_layout=True) for each in tensors]


def _copy_job(out: TensorSpec, source: TensorSpec) -> tuple[TensorSpec, Applied]:
    source = source.expand(out.shape)
    if out.dtype is source.dtype:
        out, source = as_bits(out), as_bits(source)
    supported(out.dtype in REAL and source.dtype in REAL, "a cast of an unusual dtype")
    return out, Applied(identity, [source], [(out.dtype, out.dtype)], out.dtype)


@op("_foreach_copy_", name="_foreach_copy", dtypes=(*REAL, *FP8), declines="copies between devices; fp8 casts")
def foreach_copy_(p: PlanBuilder, tensors: list[TensorSpec], sources: list[TensorSpec], non_blocking: bool) -> None:
    check_lists(tensors, sources)
    map_lists(p, list(map(_copy_job, _destinations(p, tensors), sources)), [True], "foreach_copy")


@op("_foreach_zero_", name="_foreach_zero")
def foreach_zero_(p: PlanBuilder, tensors: list[TensorSpec]) -> None:
    check_lists(tensors)
    outs = map(as_bits, _destinations(p, tensors))
    jobs = [(out, Applied(identity, [0], [(out.dtype, out.dtype)], out.dtype)) for out in outs]
    map_lists(p, jobs, [False], "foreach_zero")
