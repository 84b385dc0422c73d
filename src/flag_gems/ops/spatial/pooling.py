"""Max and average pooling, as rules for `stencil_kernels`. The 1-d ops decompose into the 2-d ones.

tap k of output o is x[o * stride - padding + k * dilation]
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, channels_last_strides, suggested_strides
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial import stencil, stencil_kernels
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Shape, TensorSpec, contiguous_strides

PADDED_CHANNELS_LAST = "padded channels-last inputs on a GPU, where stock's gradient differs from its other layouts'"

Ints = Sequence[int]
Window = tuple[int, int, int, int]  # kernel, stride, padding, dilation


def opinfos_of(name: str) -> list[str]:
    return [f"nn.functional.{name}{dims}d" for dims in (1, 2, 3)]


@triton.jit
def window(axis, o, k, REAL: tl.constexpr):
    _, stride, padding, dilation = axis.arguments[:4]
    index = o * stride - padding + k * dilation
    return index, 1.0, (index >= 0) & (index < axis.size)


@triton.jit
def window_start(axis, o, k, REAL: tl.constexpr):
    _, stride, padding, dilation = axis.arguments[:4]
    index = o * stride - padding
    return tl.where(index < 0, dilation - 1 - (-1 - index) % dilation, index), 1.0, True


@triton.jit
def window_extent(axis, o, REAL: tl.constexpr):
    """Averages count the positions from `low` to `high`, which may include the padding."""
    kernel, stride, padding, _, low, high = axis.arguments
    start = o * stride - padding
    return (tl.minimum(start + kernel, high) - tl.maximum(start, low)).to(REAL)


@triton.jit
def window_backward(axis, i, k, REAL: tl.constexpr):
    kernel, stride, padding, dilation = axis.arguments[:4]
    o = (i + padding) // stride - (axis.taps - 1 - k)
    return o, 1.0, (o >= 0) & (o < axis.size) & (i + padding - o * stride <= (kernel - 1) * dilation)


@triton.jit
def average_backward(axis, i, k, REAL: tl.constexpr):
    o, _, exists = window_backward(axis, i, k, REAL)
    return o, 1 / tl.maximum(window_extent(axis, o, REAL), 1.0), exists


def pooled_dims(p: PlanBuilder, x: TensorSpec) -> int:
    dims = 3 if "3d" in p.schema.key else 2
    valid(x.ndim in (dims + 1, dims + 2) and 0 not in x.shape[-dims - 1 :], "the input has the wrong shape")
    return dims


def _windows(
    x: TensorSpec, dims: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[list[Window], Shape]:
    """Each axis's window, and the shape of the result."""
    given = (kernel, stride or kernel, padding, dilation)
    valid(all(len(each) in (1, dims) for each in given), "a window has the wrong number of dims")
    windows = list(zip(*(tuple(each) * (dims // len(each)) for each in given)))
    lengths = []
    for size, (k, s, pad, d) in zip(x.shape[-dims:], windows):
        valid(min(k, s, d) > 0 and 0 <= pad <= k // 2 and max(k * d, s) < 2**30, "an invalid window")
        length = (size + 2 * pad - d * (k - 1) - 1 + (s - 1) * ceil_mode) // s + 1
        lengths.append(length - (ceil_mode and (length - 1) * s >= size + pad))
    valid(min(lengths) > 0, "the window is larger than the input")
    return windows, (*x.shape[:-dims], *lengths)


def result_strides(shape: Shape, x: TensorSpec, dims: int) -> Shape:
    """Only the 2-d ops, and max pooling, keep the input's memory format."""
    return suggested_strides(shape, x) if (dims, x.ndim) == (2, 4) else contiguous_strides(shape)


def _max_pool_strides(shape: Shape, x: TensorSpec, dims: int) -> Shape:
    if dims == 3 and x.ndim == 4 and not x.is_contiguous():
        if x.unsqueeze(0).has_strides(channels_last_strides((1, *x.shape))):
            return channels_last_strides((1, *shape))[1:]
    return suggested_strides(shape, x) if x.ndim == dims + 2 else contiguous_strides(shape)


def _transposed(windows: Sequence[tuple[int, ...]]) -> list[Taps]:
    """The backward pass has a tap for each window that can cover one pixel."""
    taps = []
    for each in windows:
        kernel, stride, _, dilation = each[:4]
        taps.append(Taps(cdiv((kernel - 1) * dilation + 1, stride), each))
    return taps


def check_gradient(dy: TensorSpec, x: TensorSpec, shape: Shape) -> None:
    valid(dy.shape == shape and dy.dtype is x.dtype, "grad_output does not match the output")


def launch_max_backward(
    p: PlanBuilder, label: str, rule: object, taps: list[Taps], dx: TensorSpec, dy: TensorSpec, indices: TensorSpec
) -> TensorSpec:
    valid(
        indices.shape == dy.shape and indices.dtype is torch.int64, "the indices must be int64, of the output's shape"
    )
    layout = indices.strides if indices.is_dense() and not dx.is_contiguous() else contiguous_strides(dy.shape)
    alike = []
    for each in (dy, indices):
        alike.append(each if each.has_strides(layout) else p.empty(each.shape, each.dtype, layout))
        if alike[-1] is not each:
            elementwise.copy(p, alike[-1], each)
    stencil.launch(p, label, stencil_kernels.max_backward, rule, taps, dx, alike[0], indices=alike[1])
    return dx


@op(
    *overloads("max_pool2d_with_indices", "max_pool3d_with_indices"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=opinfos_of("max_pool"),
)
def max_pool(
    p: PlanBuilder, x: TensorSpec, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[TensorSpec, TensorSpec]:
    dims = pooled_dims(p, x)
    windows, shape = _windows(x, dims, kernel, stride, padding, dilation, ceil_mode)
    strides = _max_pool_strides(shape, x, dims)
    y, indices = stencil.output(p, shape, x.dtype, strides), stencil.output(p, shape, torch.int64, strides)
    taps = [Taps(each[0], each) for each in windows]
    stencil.launch(
        p, "max_pool", stencil_kernels.max_with_indices, window, taps, y, x, indices=indices, FIRST=window_start
    )
    return y, indices


@op(
    *overloads("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=opinfos_of("max_pool"),
)
def max_pool_backward(
    p: PlanBuilder,
    dy: TensorSpec,
    x: TensorSpec,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: TensorSpec,
) -> TensorSpec:
    dims = pooled_dims(p, x)
    windows, shape = _windows(x, dims, kernel, stride, padding, dilation, ceil_mode)
    check_gradient(dy, x, shape)
    if dims == 3:
        decline_if_deterministic(p)
    dx = stencil.output(p, x.shape, x.dtype, _max_pool_strides(x.shape, x, dims))
    return launch_max_backward(p, "max_pool_backward", window_backward, _transposed(windows), dx, dy, indices)


def _averaged(
    p: PlanBuilder, x: TensorSpec, geometry: tuple[Ints, Ints, Ints], ceil_mode: bool, counts_padding: bool
) -> tuple[list[tuple[int, ...]], Shape]:
    dims = pooled_dims(p, x)
    windows, shape = _windows(x, dims, *geometry, (1,), ceil_mode)
    sizes = x.shape[-dims:]
    valid(
        dims == 2 or all(size >= each[0] for size, each in zip(sizes, windows)), "the input is smaller than the window"
    )
    margins = [each[2] * counts_padding for each in windows]
    return [(*each, -margin, size + margin) for each, size, margin in zip(windows, sizes, margins)], shape


@op(*overloads("avg_pool2d", "avg_pool3d"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=opinfos_of("avg_pool"))
def avg_pool(
    p: PlanBuilder,
    x: TensorSpec,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> TensorSpec:
    valid(divisor != 0, "the divisor is zero")
    windows, shape = _averaged(p, x, (kernel, stride, padding), ceil_mode, counts_padding)
    y = stencil.output(p, shape, x.dtype, result_strides(shape, x, len(windows)))
    over = {"divisor": float(divisor)} if divisor else {"divisor": None, "EXTENT": window_extent}
    stencil.launch(
        p, "avg_pool", stencil_kernels.weighted_sum, window, [Taps(each[0], each) for each in windows], y, x, **over
    )
    return y


@op(
    *overloads("avg_pool2d_backward", "avg_pool3d_backward"),
    dtypes=FLOATS,
    declines=f"{STRIDED_RESULT}; {PADDED_CHANNELS_LAST}",
    opinfos=opinfos_of("avg_pool"),
)
def avg_pool_backward(
    p: PlanBuilder,
    dy: TensorSpec,
    x: TensorSpec,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> TensorSpec:
    valid(divisor != 0, "the divisor is zero")
    windows, shape = _averaged(p, x, (kernel, stride, padding), ceil_mode, counts_padding)
    check_gradient(dy, x, shape)
    if len(windows) == 3:
        decline_if_deterministic(p)
    dx = stencil.output(p, x.shape, x.dtype, result_strides(x.shape, x, len(windows)))
    supported(
        not p.stock.padded_channels_last_pool_differs or dx.is_contiguous() or not any(padding), PADDED_CHANNELS_LAST
    )
    rule, over = (window_backward, float(divisor)) if divisor else (average_backward, None)
    stencil.launch(
        p, "avg_pool_backward", stencil_kernels.weighted_sum, rule, _transposed(windows), dx, dy, divisor=over
    )
    return dx
