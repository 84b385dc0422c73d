"""Plans the passes of a depthwise convolution: one filter for each channel."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from flag_gems.engines import elementwise
from flag_gems.engines.arguments import Integer
from flag_gems.engines.layout import cdiv, channels_last_strides, index_type
from flag_gems.ops.conv.depthwise_kernels import (
    Axis,
    Filters,
    Planes,
    gems_depthwise_combine,
    gems_depthwise_conv,
    gems_depthwise_filter_grad,
)
from flag_gems.ops.conv.passes import Convolution
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Multiple, Opaque, Shape, TensorSpec
from flag_gems.runtime.planning.variants import constant

_MOST_TAPS = 81  # a filter has to fit in a thread's registers
_LONGEST_STRIDE = 4


def applies(taps: Shape, stride: Shape, dilation: Shape) -> bool:
    """Whether these kernels take such a filter. The implicit GEMM takes the others."""
    is_dense = all(step == 1 or gap == 1 for step, gap in zip(stride, dilation))
    return is_dense and math.prod(taps) <= _MOST_TAPS and max(stride) <= _LONGEST_STRIDE


def _multiple(value: int, of: int) -> Integer:
    return Multiple(value, of) if of > 1 else Opaque(value)


class _Window(NamedTuple):
    """The filter along one dim."""

    taps: int
    stride: int
    upsampling: int
    padding: int
    dilation: int

    def transposed(self) -> _Window:
        return _Window(self.taps, 1, self.stride, self.dilation * (self.taps - 1) - self.padding, self.dilation)

    @property
    def rows(self) -> int:
        """Output rows that are being summed at a time."""
        return max(cdiv(self.taps, self.stride), self.upsampling)


class _Pass:
    """The tensors on the two sides of the filter, in one memory format, and the kernel arguments that describe them."""

    def __init__(
        self, p: PlanBuilder, conv: Convolution, source: TensorSpec, out: TensorSpec, channels_last: bool,
        transposed: bool = False,
    ) -> None:  # fmt: skip
        columns = conv.weight.shape[2:], conv.stride, (1, 1), conv.padding, conv.dilation
        windows = [_Window(*each) for each in zip(*columns)]
        self.down, self.across = [each.transposed() if transposed else each for each in windows]
        self.channels_last, self.taps = channels_last, self.down.taps * self.across.taps
        source, out = in_format(p, source, channels_last), in_format(p, out, channels_last)
        if source.shape[2] == out.shape[2] == self.down.taps == 1 and not conv.padding[0]:  # 1-d: slide over the batch
            source, out = source.transpose(0, 2), out.transpose(0, 2)
            self.down = _Window(1, 1, 1, 0, 1)
        self.source, self.out = source, out
        # Then the time is that of one thread, which had better have little to do.
        self.is_brief = channels_last and self.taps > 9 and out.numel <= 4096 * p.hardware.sm_count
        self.features = dict(
            dtype=out.dtype,
            channels_last=channels_last,
            taps=self.taps,
            stride=self.across.stride,
            upsampling=self.across.upsampling,
            width=out.shape[3],
            numel=out.numel,
        )

    def tile(self) -> dict[str, int]:
        """A thread's output columns and channels: as many as leave room in its registers for the filter."""
        itemsize = self.out.itemsize
        fits_twice = self.taps <= {2: 49, 4: 25, 8: 9}[itemsize] and not self.is_brief
        return dict(COLUMNS=2 if itemsize == 8 or self.is_brief else 4, VECTOR=2 if fits_twice else 1)

    def widest_vector(self, most: int) -> int:
        """Up to `most` elements along the innermost dim, which every access can take as one."""
        inner = 1 if self.channels_last else 3
        tensors = (self.source, self.out) if self.channels_last else (self.out,)
        if not all(each.aligned and each.strides[inner] == 1 for each in tensors):
            return 1
        counts = [each.shape[dim] if dim == inner else each.strides[dim] for each in tensors for dim in range(4)]
        while any(each % most for each in counts):
            most //= 2
        return most

    def arguments(self, vector: int, columns: int, rows: int, strips: int, origins: Shape) -> dict[str, Any]:
        """Tiles have `columns` x `rows` outputs. `origins` are the source and output rows of the first step."""
        source, out, down, across = self.source, self.out, self.down, self.across
        inner = 1 if self.channels_last else 3
        hinted = functools.partial(_multiple, of=vector)

        def strides(x: TensorSpec, hint: Any) -> list[Integer]:
            return [1 if dim == inner and each == 1 else hint(each) for dim, each in enumerate(x.strides)]

        def axis(dim: int, window: _Window, origins: Shape, tiles: int, tile: Integer, span: int, phase: int) -> Axis:
            reach = ((out.shape[dim] - 1) * window.stride + (window.taps - 1) * window.dilation - window.padding) + 1
            return Axis(
                size=Opaque(min(source.shape[dim], reach)),  # what no output reads may hold anything
                outputs=(hinted if dim == inner else Opaque)(out.shape[dim]),
                source_stride=source_strides[dim],
                out_stride=out_strides[dim],
                source_origin=Opaque(origins[0]),
                out_origin=Opaque(origins[1]) if dim == 2 else constant(0),
                dilation=1 if window.dilation == 1 else Opaque(window.dilation),
                tiles=Opaque(tiles),
                tile=tile,
                span=constant(span),
                taps=constant(window.taps),
                stride=constant(window.stride),
                upsampling=constant(window.upsampling),
                phase=constant(phase),
            )

        source_strides, out_strides = strides(source, hinted if self.channels_last else Opaque), strides(out, hinted)
        phase = -across.padding % across.upsampling
        span = ((columns - 1) * across.stride + across.taps - 1 + phase) // across.upsampling + 1
        left = -across.padding // across.upsampling
        return dict(
            source=source if self.channels_last else Opaque(source),
            planes=Planes(
                images=Opaque(out.shape[0]),
                channels=(hinted if self.channels_last else Opaque)(out.shape[1]),
                source_image=source_strides[0],
                source_channel=source_strides[1],
                out_image=out_strides[0],
                out_channel=out_strides[1],
                channels_last=constant(self.channels_last),
            ),
            down=axis(2, down, origins, strips, Opaque(rows), down.rows, 0),
            across=axis(3, across, (left, 0), self.column_tiles(columns), constant(columns), span, phase),
            INDEX=index_type(source, out),
        )

    def column_tiles(self, columns: int) -> int:
        return self.across.dilation * cdiv(self.out.shape[3], self.across.dilation * columns)

    def split_rows(self, steps: int, programs: int, wanted: int, sm_count: int) -> tuple[int, int]:
        """Each strip's steps, and the number of strips with those of a dilation's other phases.

        Each strip takes `programs`. Neighbours repeat a filter's height of work, so strips are short only if SMs idle.
        """
        programs *= self.down.dilation
        most = max(steps // (2 * self.down.rows), sm_count // programs)
        each = cdiv(steps, max(min(wanted // programs, most), 1))
        return each, cdiv(steps, each) * self.down.dilation


def in_format(p: PlanBuilder, x: TensorSpec, channels_last: bool) -> TensorSpec:
    """`x`, or a copy if neighbouring threads would read it far apart."""
    inner = 1 if channels_last else 3
    if x.strides[inner] <= 1 or x.shape[inner] == 1:
        return x
    copy = p.empty(x.shape, x.dtype, channels_last_strides(x.shape) if channels_last else None)
    elementwise.copy(p, copy, x)
    return copy


def _filters(p: PlanBuilder, weight: TensorSpec, by_tap: bool) -> TensorSpec:
    """As [channels, taps]. With `by_tap`, the channels of each tap are contiguous."""
    channels, _, height, width = weight.shape
    filters = weight.view((channels, height * width))
    if filters is None or by_tap:
        copy = p.empty(weight.shape, weight.dtype, (1, 1, width * channels, channels))
        elementwise.copy(p, copy, weight)
        return copy.as_strided((channels, height * width), (1, channels))
    return filters


def _convolve(p: PlanBuilder, work: _Pass, weight: TensorSpec, bias: TensorSpec | None, flip: bool) -> None:
    out, down, across = work.out, work.down, work.across
    default = dict(work.tile(), UNROLL=1, THREADS=1536 if work.taps <= 9 else 512, num_warps=4)
    default["BY_TAP"] = work.taps > 9 and not work.is_brief
    config = p.config("depthwise", default, **work.features)
    columns = cdiv(config["COLUMNS"], across.upsampling) * across.upsampling
    vector = work.widest_vector(config["VECTOR"] if work.channels_last else columns & -columns)
    block = config["num_warps"] * p.hardware.warp_size * (vector if work.channels_last else 1)
    blocks = cdiv(out.shape[0] * out.shape[1] * work.column_tiles(columns), block)
    wanted = p.hardware.sm_count * config["THREADS"] // (config["num_warps"] * p.hardware.warp_size)
    steps = cdiv(out.shape[2], down.dilation * down.upsampling)
    steps, strips = work.split_rows(steps, blocks, wanted + blocks - 1, p.hardware.sm_count)
    top = cdiv(-down.padding, down.upsampling)
    oldest = (top * down.upsampling + down.padding) - (down.rows - 1) * down.dilation
    by_tap = work.channels_last and config["BY_TAP"]
    filters = _filters(p, weight, by_tap)
    hinted = functools.partial(_multiple, of=vector if by_tap else 1)
    p.launch(
        gems_depthwise_conv,
        blocks * strips,
        out=out,
        filters=Filters(
            weights=filters if by_tap else Opaque(filters),
            first=hinted((work.taps - 1) * filters.strides[1] if flip else 0),
            tap_stride=hinted(-filters.strides[1] if flip else filters.strides[1]),
            bias=Opaque(bias or weight),
            bias_stride=Opaque(bias.strides[0] if bias else 0),
            has_bias=Opaque(int(bias is not None)),
            channel_stride=1 if by_tap else Opaque(filters.strides[0]),
        ),
        ACCUMULATOR=compute_type(out.dtype),
        BLOCK=block,
        UNROLL=config["UNROLL"],
        num_warps=config["num_warps"],
        **work.arguments(vector, columns, steps * down.upsampling, strips, (top, oldest)),
    )


def forward(p: PlanBuilder, conv: Convolution, bias: TensorSpec | None, channels_last: bool) -> None:
    """Writes `y`."""
    _convolve(p, _Pass(p, conv, conv.x, conv.y, channels_last), conv.weight, bias, False)


def backward_data(p: PlanBuilder, conv: Convolution, bias: TensorSpec | None, channels_last: bool) -> None:
    """Writes `x`."""
    _convolve(p, _Pass(p, conv, conv.y, conv.x, channels_last, transposed=True), conv.weight, bias, True)


def backward_weight(p: PlanBuilder, conv: Convolution, bias_grad: TensorSpec | None, channels_last: bool) -> None:
    """Writes `weight`, and the sum of each channel of `y` to `bias_grad`."""
    work = _Pass(p, conv, conv.x, conv.y, channels_last)
    grad, down = work.out, work.down
    images, channels = grad.shape[:2]
    tile = work.tile()
    # One wave of programs, since each ends in a reduction. A thread's registers grow with its taps.
    resident = 1024 if work.taps <= 9 or not channels_last else 384 if work.taps <= 25 else 256
    default = dict(tile, LANES=32 // tile["VECTOR"], THREADS=resident, num_warps=4)
    config = p.config("depthwise_filter_grad", default, **work.features)
    threads = config["num_warps"] * p.hardware.warp_size
    vector = work.widest_vector(config["VECTOR"]) if channels_last else 1
    lanes = config["LANES"] if channels_last else 1
    block_c, block_p = lanes * vector, threads // lanes
    blocks = cdiv(channels, block_c)
    wanted = max(p.hardware.sm_count * config["THREADS"] // threads // blocks, 1)
    place_blocks = cdiv(images * work.column_tiles(config["COLUMNS"]), block_p)
    splits = cdiv(place_blocks, cdiv(place_blocks, wanted))
    # Step `i` pairs the source rows from `i * stride` on with the gradient's rows up to `i`.
    step, outputs = down.stride * down.dilation, cdiv(grad.shape[2], down.dilation)
    first = min(down.padding // step, down.rows - 1, outputs - 1)
    last = max(outputs, min(outputs + down.rows - 1, cdiv(work.source.shape[2] + down.padding, step)))
    steps, strips = work.split_rows(last - first, blocks * splits, blocks * wanted, p.hardware.sm_count)
    group = 8 if work.taps > 9 else 4
    pitch = cdiv(work.taps + 1, group) * group
    partials = p.empty((splits * strips, channels, pitch), compute_type(grad.dtype))
    origins = first * step - down.padding, first * down.dilation
    p.launch(
        gems_depthwise_filter_grad,
        blocks * splits * strips,
        partials=partials,
        grad=grad,
        splits=Opaque(splits),
        BLOCK_P=block_p,
        BLOCK_C=block_c,
        GROUP=group,
        num_warps=config["num_warps"],
        **work.arguments(vector, config["COLUMNS"], steps, strips, origins),
    )
    parts = 8 if splits * strips <= 16 else 64
    p.launch(
        gems_depthwise_combine,
        cdiv(channels * pitch, 1024 // parts),
        filter_grad=Opaque(conv.weight),
        bias_grad=Opaque(bias_grad),
        partials=partials,
        parts=Opaque(splits * strips),
        taps=Opaque(work.taps),
        pitch=Opaque(pitch),
        length=Multiple(channels * pitch, 4),
        PARTS=parts,
        BLOCK=1024 // parts,
    )
