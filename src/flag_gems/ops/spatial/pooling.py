"""Max and average pooling, with fixed and with adaptive windows. The 1-d ops decompose into the 2-d ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv, channels_last_strides, suggested_strides
from flag_gems.ops.indexing.determinism import decline_if_deterministic
from flag_gems.ops.spatial import stencil
from flag_gems.ops.spatial.stencil import STRIDED_RESULT, Taps
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op, overloads
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.dtypes import FLOATS
from flag_gems.runtime.operands import Int64, Shape, TensorSpec, contiguous_strides

PADDED_CHANNELS_LAST = "padded channels-last inputs on a GPU, where stock's gradient differs from its other layouts'"

Ints = Sequence[int]
Window = tuple[int, int, int, int]  # kernel, stride, padding, dilation


def _infos(name: str) -> list[str]:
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
def windows_over(axis, i, k, REAL: tl.constexpr):
    kernel, stride, padding, dilation = axis.arguments[:4]
    o = (i + padding) // stride - (axis.taps - 1 - k)
    return o, 1.0, (o >= 0) & (o < axis.size) & (i + padding - o * stride <= (kernel - 1) * dilation)


@triton.jit
def shares_of_windows(axis, i, k, REAL: tl.constexpr):
    o, _, exists = windows_over(axis, i, k, REAL)
    return o, 1 / tl.maximum(window_extent(axis, o, REAL), 1.0), exists


@triton.jit
def _span(o, whole, parts):
    """Where part `o` of `whole` starts and ends, rounded outwards."""
    return (o * whole // parts).to(o.dtype), (((o + 1) * whole + parts - 1) // parts).to(o.dtype)


@triton.jit
def adaptive(axis, o, k, REAL: tl.constexpr):
    """With the two sizes swapped, this rule is its own transpose."""
    start, end = _span(o, axis.arguments[0], axis.arguments[1])
    return start + k, 1.0, start + k < end


@triton.jit
def adaptive_extent(axis, o, REAL: tl.constexpr):
    start, end = _span(o, axis.arguments[0], axis.arguments[1])
    return (end - start).to(REAL)


@triton.jit
def adaptive_shares(axis, i, k, REAL: tl.constexpr):
    o, _, exists = adaptive(axis, i, k, REAL)
    start, end = _span(o, axis.arguments[1], axis.arguments[0])
    return o, 1 / (end - start).to(REAL), exists


def _dims(p: PlanBuilder, x: TensorSpec) -> int:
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


def _strides(shape: Shape, x: TensorSpec, dims: int) -> Shape:
    """Only the 2-d ops, and max pooling, keep the input's memory format."""
    return suggested_strides(shape, x) if (dims, x.ndim) == (2, 4) else contiguous_strides(shape)


def _max_pool_strides(p: PlanBuilder, shape: Shape, x: TensorSpec, dims: int) -> Shape:
    if dims == 3 and x.ndim == 4 and p.stock.unbatched_channels_last_pool and not x.is_contiguous():
        if x.unsqueeze(0).has_strides(channels_last_strides((1, *x.shape))):
            return channels_last_strides((1, *shape))[1:]
    return suggested_strides(shape, x) if x.ndim == dims + 2 else contiguous_strides(shape)


def _transposed(windows: Sequence[tuple[int, ...]]) -> list[Taps]:
    return [Taps(cdiv((each[0] - 1) * each[3] + 1, each[1]), each) for each in windows]


def _check_gradient(dy: TensorSpec, x: TensorSpec, shape: Shape) -> None:
    valid(dy.shape == shape and dy.dtype is x.dtype, "the gradient is unlike the result")


def _route(
    p: PlanBuilder, label: str, rule: object, taps: list[Taps], dx: TensorSpec, dy: TensorSpec, indices: TensorSpec
) -> TensorSpec:
    valid(indices.shape == dy.shape and indices.dtype is torch.int64, "the indices are unlike the result")
    layout = indices.strides if indices.is_dense() and not dx.is_contiguous() else contiguous_strides(dy.shape)
    alike = []
    for each in (dy, indices):
        alike.append(each if each.has_strides(layout) else p.empty(each.shape, each.dtype, layout))
        if alike[-1] is not each:
            elementwise.copy(p, alike[-1], each)
    stencil.launch(p, label, stencil.route, rule, taps, dx, alike[0], indices=alike[1])
    return dx


@op(
    *overloads("max_pool2d_with_indices", "max_pool3d_with_indices"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=_infos("max_pool"),
)
def max_pool(
    p: PlanBuilder, x: TensorSpec, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[TensorSpec, TensorSpec]:
    dims = _dims(p, x)
    windows, shape = _windows(x, dims, kernel, stride, padding, dilation, ceil_mode)
    strides = _max_pool_strides(p, shape, x, dims)
    y, indices = stencil.output(p, shape, x.dtype, strides), stencil.output(p, shape, torch.int64, strides)
    taps = [Taps(each[0], each) for each in windows]
    stencil.launch(p, "max_pool", stencil.maximum, window, taps, y, x, indices=indices, FIRST=window_start)
    return y, indices


@op(
    *overloads("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=_infos("max_pool"),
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
    dims = _dims(p, x)
    windows, shape = _windows(x, dims, kernel, stride, padding, dilation, ceil_mode)
    _check_gradient(dy, x, shape)
    if dims == 3:
        decline_if_deterministic(p)
    dx = stencil.output(p, x.shape, x.dtype, _max_pool_strides(p, x.shape, x, dims))
    return _route(p, "max_pool_backward", windows_over, _transposed(windows), dx, dy, indices)


def _averaged(
    p: PlanBuilder, x: TensorSpec, geometry: tuple[Ints, Ints, Ints], ceil_mode: bool, counts_padding: bool
) -> tuple[list[tuple[int, ...]], Shape]:
    dims = _dims(p, x)
    windows, shape = _windows(x, dims, *geometry, (1,), ceil_mode)
    sizes = x.shape[-dims:]
    valid(dims == 2 or all(size >= each[0] for size, each in zip(sizes, windows)), "the input is below the window")
    margins = [each[2] * counts_padding for each in windows]
    return [(*each, -margin, size + margin) for each, size, margin in zip(windows, sizes, margins)], shape


@op(*overloads("avg_pool2d", "avg_pool3d"), dtypes=FLOATS, declines=STRIDED_RESULT, opinfos=_infos("avg_pool"))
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
    y = stencil.output(p, shape, x.dtype, _strides(shape, x, len(windows)))
    over = {"divisor": float(divisor)} if divisor else {"divisor": None, "EXTENT": window_extent}
    stencil.launch(p, "avg_pool", stencil.weigh, window, [Taps(each[0], each) for each in windows], y, x, **over)
    return y


@op(
    *overloads("avg_pool2d_backward", "avg_pool3d_backward"),
    dtypes=FLOATS,
    declines=f"{STRIDED_RESULT}; {PADDED_CHANNELS_LAST}",
    opinfos=_infos("avg_pool"),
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
    _check_gradient(dy, x, shape)
    if len(windows) == 3:
        decline_if_deterministic(p)
    dx = stencil.output(p, x.shape, x.dtype, _strides(x.shape, x, len(windows)))
    supported(
        not p.stock.padded_channels_last_pool_differs or dx.is_contiguous() or not any(padding), PADDED_CHANNELS_LAST
    )
    rule, over = (windows_over, float(divisor)) if divisor else (shares_of_windows, None)
    stencil.launch(p, "avg_pool_backward", stencil.weigh, rule, _transposed(windows), dx, dy, divisor=over)
    return dx


def _adaptive_shape(p: PlanBuilder, x: TensorSpec, lengths: Ints) -> Shape:
    dims = _dims(p, x)
    valid(len(lengths) == dims and min(lengths) >= 0, "an invalid output size")
    return (*x.shape[:-dims], *lengths)


def _adaptive_taps(source: TensorSpec, out: TensorSpec, dims: int) -> list[Taps]:
    taps = []
    for size, length in zip(source.shape[-dims:], out.shape[-dims:]):
        straddles = bool(length and size and size % length and length % size)
        is_narrow = size * (length + 1) < 2**30
        taps.append(Taps(cdiv(size, length or 1) + straddles, (size, length) if is_narrow else (Int64(size), length)))
    return taps


@op(
    *overloads("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    "adaptive_avg_pool2d.out",
    "adaptive_avg_pool3d.out",
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=_infos("adaptive_avg_pool"),
)
def adaptive_avg_pool(p: PlanBuilder, x: TensorSpec, lengths: Ints) -> TensorSpec:
    shape = _adaptive_shape(p, x, lengths)
    y = stencil.output(p, shape, x.dtype, _strides(shape, x, len(lengths)))
    taps = _adaptive_taps(x, y, len(lengths))
    stencil.launch(p, "adaptive_avg_pool", stencil.weigh, adaptive, taps, y, x, divisor=None, EXTENT=adaptive_extent)
    return y


def _adaptive_gradient_dims(p: PlanBuilder, dy: TensorSpec, x: TensorSpec) -> int:
    dims = _dims(p, x)
    valid(dy.ndim == x.ndim and 0 not in dy.shape[1:], "the gradient has the wrong shape")
    _check_gradient(dy, x, (*x.shape[:-dims], *dy.shape[-dims:]))
    return dims


@op(
    *overloads("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    "adaptive_avg_pool3d_backward.grad_input",
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=_infos("adaptive_avg_pool"),
)
def adaptive_avg_pool_backward(p: PlanBuilder, dy: TensorSpec, x: TensorSpec) -> TensorSpec:
    dims = _adaptive_gradient_dims(p, dy, x)
    dx = stencil.output(p, x.shape, x.dtype, _strides(x.shape, x, dims))
    decline_if_deterministic(p)
    taps = _adaptive_taps(dy, dx, dims)
    stencil.launch(p, "adaptive_avg_pool_backward", stencil.weigh, adaptive_shares, taps, dx, dy, divisor=None)
    return dx


@op(
    *overloads("adaptive_max_pool2d", "adaptive_max_pool3d"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=_infos("adaptive_max_pool"),
)
def adaptive_max_pool(p: PlanBuilder, x: TensorSpec, lengths: Ints) -> tuple[TensorSpec, TensorSpec]:
    shape = _adaptive_shape(p, x, lengths)
    strides = _strides(shape, x, len(lengths))
    y, indices = stencil.output(p, shape, x.dtype, strides), stencil.output(p, shape, torch.int64, strides)
    taps = _adaptive_taps(x, y, len(lengths))
    stencil.launch(p, "adaptive_max_pool", stencil.maximum, adaptive, taps, y, x, indices=indices, FIRST=adaptive)
    return y, indices


@op(
    *overloads("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
    dtypes=FLOATS,
    declines=STRIDED_RESULT,
    opinfos=_infos("adaptive_max_pool"),
)
def adaptive_max_pool_backward(p: PlanBuilder, dy: TensorSpec, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
    dims = _adaptive_gradient_dims(p, dy, x)
    dx = stencil.output(p, x.shape, x.dtype, _strides(x.shape, x, dims))
    if dims == 2:
        decline_if_deterministic(p)
    supported(dims == 2 or indices.is_contiguous(), STRIDED_RESULT)
    return _route(p, "adaptive_max_pool_backward", adaptive, _adaptive_taps(dy, dx, dims), dx, dy, indices)
