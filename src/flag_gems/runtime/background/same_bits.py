"""The calls that stock may serve while their kernel is compiled, because both give the same bits.

Any other call waits: a forward pass that rounds unlike its recomputation can route tokens to other experts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from flag_gems.runtime.declare import DECLARED, schema_for
from flag_gems.runtime.planning.operands import TensorSpec

if TYPE_CHECKING:
    from flag_gems.runtime.background.messages import Planned
    from flag_gems.runtime.devices.driver import Driver

# `neg` and `relu` are left out, since their NaNs have other bits than stock's.
# Each moves, selects or compares elements, or rounds once. tests/runtime/test_same_bits.py checks them on the GPU.
OPS = frozenset(
    """
    cat stack clone copy to_copy fill zero constant_pad_nd slice_backward select_backward repeat roll flip tril triu
    embedding gather index index_select where masked_fill
    eq ne lt le gt ge isnan isinf logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not
    add sub rsub mul div threshold_backward
    """.split()
)
INTEGER_OPS = frozenset({"sum", "cumsum", "all", "any", "sort"})  # on integers, the order of the work does not show
INTEGERS = (torch.bool, torch.int32, torch.int64)
DTYPES = (*INTEGERS, torch.float16, torch.bfloat16, torch.float32)
LONGEST_UNSTABLE_SORT = 32  # stock's is stable from there on, as ours always is


def stock_may_serve(planned: Planned, driver: Driver) -> bool:
    key, call = planned.key, planned.call
    if not (planned.routes and planned.settings["routing"] and driver.has_stocks_bits):
        return False
    name = DECLARED[key].name
    if name not in OPS | INTEGER_OPS or "mode" in key:  # division with rounding takes several steps
        return False
    if name == "sort":
        x, dim = call.arguments[0], call.arguments[schema_for(key).names.index("dim")]
        if not x.ndim or x.shape[dim] <= LONGEST_UNSTABLE_SORT:
            return False
    values = [each for argument in call.arguments for each in (argument if type(argument) is list else [argument])]
    dtypes = [each.dtype if type(each) is TensorSpec else each for each in values]
    return all(each in (DTYPES if name in OPS else INTEGERS) for each in dtypes if isinstance(each, torch.dtype))
