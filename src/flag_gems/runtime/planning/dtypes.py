"""The dtypes that kernels handle, in the groups that declarations name."""

from __future__ import annotations

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
INTEGRALS = (*INTEGERS, torch.bool)
NUMERIC = (*FLOATS, *INTEGERS)
REAL = (*NUMERIC, torch.bool)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
ANY_FP8 = (*FP8, torch.float8_e4m3fnuz)  # with the format of AMD's gfx94x, which only the fused ops take
COMPLEX = (torch.complex64, torch.complex128)  # kernels see them as pairs of floats
INDICES = (torch.int32, torch.int64)

TRITON_NAMES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float8_e4m3fnuz: "fp8e4b8",
}


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` runs in: float32 for the narrower floats."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
