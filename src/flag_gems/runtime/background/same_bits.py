"""The calls that stock may serve while their kernel is compiled, because both give the same bits.

Any other call waits: a forward pass that rounds unlike its recomputation can route tokens to other experts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from flag_gems.runtime.declare import DECLARED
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
DTYPES = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)


def stock_may_serve(planned: Planned, driver: Driver) -> bool:
    key, call = planned.key, planned.call
    if not (planned.routes and planned.settings["routing"] and driver.has_stocks_bits):
        return False
    if DECLARED[key].name not in OPS or "mode" in key:  # division with rounding takes several steps
        return False
    values = [each for argument in call.arguments for each in (argument if type(argument) is list else [argument])]
    dtypes = [each.dtype if type(each) is TensorSpec else each for each in values]
    return all(each in DTYPES for each in dtypes if isinstance(each, torch.dtype))
