"""Plans grouped products with the warp-specialised kernel wherever the copy engine can read the operands."""

from __future__ import annotations

from flag_gems.ops.products.grouped import Groups, portable_groups
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.vendors.nvidia.hopper.ops.dependent_launch import early_start
from flag_gems.vendors.nvidia.hopper.ops.matmul import is_readable, transpositions
from flag_gems.vendors.nvidia.hopper.ops.specialised.launch import launch_grouped

_LEAST_DEPTH = 128  # with less, a step's window of 64 rows may not fit inside the operands


def multiply_groups(p: PlanBuilder, groups: Groups) -> None:
    out, a, b, _, by_depth = groups
    suits = p.device_type != "cpu" and a.itemsize == 2 and is_readable(out)  # the interpreter cannot run Gluon
    transposed = transpositions(a, b) if suits else None
    if transposed is None or (by_depth and (transposed != (True, False) or a.shape[2] < _LEAST_DEPTH)):
        return portable_groups(p, groups)
    features = groups.features()
    default = dict(SPECIALISED=False, BLOCK_M=128, BLOCK_N=256 if features["n"] > 128 else 128)
    config = p.config("grouped_mm_specialised", default, **features)
    if not config["SPECIALISED"]:
        return portable_groups(p, groups)
    launch_grouped(p, groups, transposed, config, early_start(p))
