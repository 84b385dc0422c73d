"""Plans grouped products with the warp-specialised kernel wherever the copy engine can read the operands."""

from __future__ import annotations

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.products.grouped import Groups, portable_groups
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.operands import TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.descriptors import is_describable, is_readable, transpositions
from flag_gems.vendors.nvidia.hopper.ops.specialised.choice import shape_in
from flag_gems.vendors.nvidia.hopper.ops.specialised.launch import launch_grouped

_LEAST_DEPTH = 128  # with less, a step's window of 64 rows may not fit inside the operands


def _with_rows(p: PlanBuilder, x: TensorSpec) -> TensorSpec:
    """`x`, or a copy whose rows are contiguous."""
    if is_describable(x):
        return x
    copy = p.empty((1, x.shape[1], cdiv(x.shape[2], 8) * 8), x.dtype).narrow(2, 0, x.shape[2])
    elementwise.copy(p, copy, x)
    return copy


def multiply_groups(p: PlanBuilder, groups: Groups) -> None:
    out, a, b, _, by_depth = groups
    suits = p.device_type != "cpu" and a.itemsize == 2 and is_readable(out)  # the interpreter cannot run Gluon
    transposed = transpositions(a, b) if suits else None
    if transposed is None or (by_depth and a.shape[2] < _LEAST_DEPTH):
        return portable_groups(p, groups)
    features = groups.features()
    width = 256 if features["n"] > 128 else 128
    # Groups of a few rows are bound by reading `b`, which the portable kernel does as well, and it finds them sooner.
    is_ahead = by_depth or features["m"] > 32 or transposed[0]
    default = dict(SPECIALISED=is_ahead, BLOCK_M=128, BLOCK_N=width, TURNS=False)
    config = p.config("grouped_mm_specialised", default, **features)
    if not config["SPECIALISED"]:
        return portable_groups(p, groups)
    if by_depth:  # the copy engine can stop at any row, but not at any column
        groups = groups._replace(a=_with_rows(p, a.transpose(1, 2)).transpose(1, 2), b=_with_rows(p, b))
        transposed = True, False
    launch_grouped(p, groups, transposed, shape_in(config, promoted=False), early_start(p))
