"""PyTorch's type promotion, from metadata."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence

import torch

from flag_gems.runtime.declines import Unsupported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, TensorSpec

Operand = TensorSpec | Number


class Promotion(enum.Enum):
    DEFAULT = enum.auto()
    TO_FLOAT = enum.auto()  # integers and bool become the default dtype
    TO_BOOL = enum.auto()  # operands promote as by default, and the result is bool


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


@functools.cache
def promote_types(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    try:
        return torch.promote_types(a, b)
    except RuntimeError:
        raise Unsupported("dtypes that do not promote") from None


def result_type(p: PlanBuilder, operands: Sequence[Operand]) -> torch.dtype:
    """Tensors outrank 0-dim tensors, which outrank Python numbers. A lower rank counts only in a higher category."""
    by_rank: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        rank = (0 if operand.shape else 1) if isinstance(operand, TensorSpec) else 2 if operand.wrapped else 1
        before = by_rank[rank]
        by_rank[rank] = operand.dtype if before is None else promote_types(before, operand.dtype)
    result = by_rank[0]
    for rank in (1, 2):
        dtype = by_rank[rank]
        if dtype is not None and (result is None or _category(dtype) > _category(result)):
            result = p.setting("default_dtype") if rank == 2 and dtype.is_floating_point else dtype
    assert result is not None
    return result
