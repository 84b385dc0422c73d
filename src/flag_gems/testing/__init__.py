"""Checks for tests. The submodules are the conformance suite's machinery, and are not public."""

from __future__ import annotations

import torch

__all__ = ["RESOLUTION", "assert_close", "assert_equal"]

RESOLUTION: dict[torch.dtype, float] = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 0),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), 1e-3),
    **dict.fromkeys((torch.float16, torch.complex32), 1e-3),
    torch.bfloat16: 0.016,
    **dict.fromkeys((torch.float32, torch.complex64), 1.3e-6),
    **dict.fromkeys((torch.float64, torch.complex128), 1e-7),
}


def assert_close(
    res: torch.Tensor,
    ref: torch.Tensor,
    dtype: torch.dtype | None,
    equal_nan: bool = False,
    reduce_dim: int = 1,
    atol: float = 1e-4,
) -> None:
    """`res` must have `dtype` (None: float32), and be within `atol * reduce_dim` and `RESOLUTION[dtype]` of `ref`."""
    dtype = dtype or torch.float32
    if res.dtype != dtype:
        raise AssertionError(f"expected dtype {dtype}, got {res.dtype}")
    ref = ref.to(res.device, dtype)
    if dtype.is_floating_point and dtype.itemsize == 1:  # PyTorch compares 8-bit floats only bit for bit
        res, ref = res.float(), ref.float()
    torch.testing.assert_close(res, ref, atol=atol * reduce_dim, rtol=RESOLUTION[dtype], equal_nan=equal_nan)


def assert_equal(res: torch.Tensor, ref: torch.Tensor, equal_nan: bool = False) -> None:
    torch.testing.assert_close(res, ref.to(res.device), atol=0, rtol=0, equal_nan=equal_nan)
