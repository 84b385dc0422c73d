"""CUTLASS, through the grouped GEMM kernels that PyTorch bundles. A plain matmul is a single group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import supported
from flag_gems.runtime.dispatch.overrides import get_overrides

_MOST_GROUPS = 1023  # one thread block prepares all the groups


def obstacle(target: str | None) -> str | None:
    if target not in ("sm_90", "sm_100"):
        return f"CUTLASS needs sm_90a or sm_100a, and the target is {target or 'no GPU'}"
    return None if torch.version.cuda else "this PyTorch was built without CUDA, and so bundles no CUTLASS"


def _screen(a: Tensor, b: Tensor, dtype: torch.dtype, groups: int) -> None:
    """Declines what PyTorch would reject, or would hand to cuBLAS instead."""
    supported(a.dtype is b.dtype is dtype, "an operand's dtype")
    supported(a.device == b.device and a.device.type == get_backend_state().device_name, "an operand's device")
    supported(a.numel() and b.numel() and a.shape[-1] == b.shape[-2], "empty operands, or shapes that do not fit")
    supported(
        0 < groups <= _MOST_GROUPS and all(x.ndim == 2 or len(x) == groups for x in (a, b)), "the number of groups"
    )
    supported(_is_aligned(a) and _is_aligned(b), "an operand is not dense in rows or columns of whole 16 bytes")


def _is_aligned(x: Tensor) -> bool:
    (rows, columns), (*outer, down, across) = x.shape[-2:], x.stride()
    by_column = down == 1 and across >= rows
    if not by_column and not (across == 1 and down >= columns):
        return False
    strides = (*outer, across if by_column else down)
    return not x.data_ptr() % 16 and not any(stride * x.itemsize % 16 for stride in strides)


def _as_group(x: Tensor) -> Tensor:
    return x.as_strided((1, *x.shape), (0, *x.stride()))


def _only_group(x: Tensor) -> Tensor:
    """An aten op's result must not be a view."""
    return x.squeeze_(0)


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    supported(a.ndim in (2, 3) and b.ndim in (2, 3) and (ends is None) == (a.ndim == b.ndim == 3), "the ranks")
    supported(bias is None and dtype in (None, torch.bfloat16), "a bias, or another dtype for the result")
    _screen(a, b, torch.bfloat16, len(a) if ends is None else ends.numel())
    return get_overrides().stock_kernel("_grouped_mm")(a, b, ends)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    supported(a.ndim == b.ndim == 3, "the ranks")
    supported(not b.shape[2] % 8, "the result's rows would be padded")
    return grouped_mm(a, b, None, None, None)


def mm(a: Tensor, b: Tensor) -> Tensor:
    supported(a.ndim == b.ndim == 2, "the ranks")
    return _only_group(bmm(_as_group(a), _as_group(b)))


def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, scale_result: Tensor | None,
    dtype: torch.dtype | None, fast_accumulation: bool,
) -> Tensor:  # fmt: skip
    supported(a.ndim == b.ndim == 2, "the ranks")
    supported(bias is None and scale_result is None and dtype is torch.bfloat16, "a bias, or a result not in bfloat16")
    _screen(a, b, torch.float8_e4m3fn, 1)
    supported(torch.cuda.get_device_capability(a.device)[0] == 9, "fp8 on another GPU than sm_90")
    (m, k), n = a.shape, b.shape[1]
    supported(a.stride(1) == b.stride(0) == 1 and not k % 16 and not n % 16, "the operands' layout")
    by_row = scale_a.shape == (m, 1) and scale_b.shape == (1, n) and scale_a.dtype is scale_b.dtype is torch.float32
    supported(by_row and scale_a.is_contiguous() and scale_b.is_contiguous(), "scales that are not by row")
    supported(not scale_a.data_ptr() % 16 and not scale_b.data_ptr() % 16, "unaligned scales")
    operands = _as_group(a), _as_group(b), scale_a.view(1, m), scale_b.view(1, n)
    kernel = get_overrides().stock_kernel("_scaled_grouped_mm")
    return _only_group(kernel(*operands, None, None, None, dtype, fast_accumulation))


KERNELS: dict[tuple[str, str], Callable[..., Any]] = {
    ("mm", "default"): mm,
    ("bmm", "default"): bmm,
    ("_scaled_mm", "default"): scaled_mm,
    ("_grouped_mm", "default"): grouped_mm,
}
