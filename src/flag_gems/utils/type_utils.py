"""Dtypes, on the host."""

import torch

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to sum in: 32 bits for a 16-bit float, and else the same."""
    return _WIDER.get(dtype, dtype)
