"""Grid sampling: out[n, c, point] = sum over the corners around grid[n, point] of weight(corner) * x[n, c, corner].

As in spatial transformer networks (Jaderberg et al., 2015). A corner's weight is the product of one weight for each
axis: of 1 tap for nearest, 2 for linear and 4 for cubic interpolation. A program finds the corners of BLOCK_P points
once, and then walks over the channels. The backward pass scatters to the same corners with atomics, and sums
grad * x[corner] over the channels, from which the derivatives of the weights give the grid's gradient.

With LANES = 1 a thread has one point and takes its channels in turn. With SPREAD = TAPS, neighbouring threads share a
point, and each takes one tap of the last axis: those lie side by side, so one access reaches them all. With more LANES
the images are channels-last, and tiles are [BLOCK_P, LANES channels], so that each corner is one coalesced access
however scattered the points are.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Integers, Pointer
from flag_gems.engines.indexing import unravel
from flag_gems.engines.maths import convert, divide, libdevice

ZEROS, BORDER, REFLECTION = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # aten's `padding_mode`


class Images(NamedTuple):
    """[batch, channels, *space]"""

    data: Pointer
    image_stride: Integer
    strides: Integers  # of the spatial dims
    channel_stride: Integer


class Grid(NamedTuple):
    """[batch, points, coordinate], with the innermost spatial dim's coordinate first."""

    data: Pointer
    image_stride: Integer
    point_stride: Integer
    coordinate_stride: Integer
    images: Integer
    points: Integer  # in one image
    sizes: Integers  # of the space that is sampled
    aligns_corners: Integer


@triton.jit
def _pad(position, size, aligned, PADDING: tl.constexpr, KEEPS_NAN: tl.constexpr):
    """A position in pixels brought inside the image as PADDING says, and the derivative of that."""
    slope = tl.full(position.shape, 1, position.dtype)
    last = (size - 1).to(position.dtype)
    if PADDING == REFLECTION:
        low = tl.where(aligned, 0.0, -0.5).to(position.dtype)
        span = tl.zeros_like(position) + tl.where(aligned, last, last + 1)
        distance = tl.abs(position - low)
        rest, flips = libdevice.fmod(distance, span), tl.floor(divide(distance, span))
        is_mirrored = flips != 2 * tl.floor(flips * 0.5)
        slope = tl.where(is_mirrored != (position < low), -slope, slope)
        position = tl.where(span == 0, 0.0, tl.where(is_mirrored, span - rest, rest) + low)
    if PADDING != ZEROS:
        slope = tl.where((position > 0) & (position < last), slope, 0.0)
        inside = tl.where(position > 0, tl.where(position < last, position, last), 0.0)
        position = tl.where(position != position, position, inside) if KEEPS_NAN else inside
    return tl.where(tl.abs(position) < 2.0**30, position, -100.0), slope  # NaN too lies outside


@triton.jit
def _cubic_near(x):
    """Keys' cubic convolution kernel with a = -0.75, and its derivative, up to a distance of 1."""
    return (1.25 * x - 2.25) * x * x + 1, (3.75 * x - 4.5) * x


@triton.jit
def _cubic_far(x):
    """The same from 1 to 2."""
    return ((3.75 - 0.75 * x) * x - 6) * x + 3, (7.5 - 2.25 * x) * x - 6


@triton.jit
def _taps(coordinate, size, aligned, TAPS: tl.constexpr, PADDING: tl.constexpr, BACKWARD: tl.constexpr):
    """Along one axis: each tap's pixel, its weight, and the weight's derivative by the coordinate."""
    extent = tl.where(aligned, size - 1, size).to(coordinate.dtype)
    position = ((coordinate + 1) * extent - tl.where(aligned, 0.0, 1.0).to(coordinate.dtype)) * 0.5
    if TAPS == 4:  # each tap is padded by itself
        below = tl.floor(position)
        t, scale = position - below, extent * 0.5
        pixels = ()
        for tap in tl.static_range(4):
            pixels = pixels + (_pad(below + (tap - 1), size, aligned, PADDING, False)[0].to(tl.int32),)
        a, b, c, d = _cubic_far(t + 1), _cubic_near(t), _cubic_near(1 - t), _cubic_far(2 - t)
        return pixels, (a[0], b[0], c[0], d[0]), (a[1] * scale, b[1] * scale, -c[1] * scale, -d[1] * scale)
    else:
        position, slope = _pad(position, size, aligned, PADDING, BACKWARD)
        if TAPS == 1:
            return (libdevice.rint(position).to(tl.int32),), (tl.zeros_like(slope) + 1,), (tl.zeros_like(slope),)
        else:
            below, slope = tl.floor(position), slope * (extent * 0.5)
            return (
                (below.to(tl.int32), below.to(tl.int32) + 1),
                (below + 1 - position, position - below),
                (-slope, slope),
            )


@triton.jit
def _points(grid, INDEX: tl.constexpr, BLOCK_P: tl.constexpr, LANES: tl.constexpr, SPREAD: tl.constexpr):
    """This program's images and points, which of them exist, and its first channels."""
    program = tl.program_id(0).to(INDEX)
    if LANES == 1:
        index = program * BLOCK_P + tl.arange(0, BLOCK_P * SPREAD) // SPREAD
        image, point = unravel(index, (grid.images, grid.points))
        return image, point, image < grid.images, tl.cast(0, INDEX)
    else:
        image, block = unravel(program, (grid.images, tl.cdiv(grid.points, BLOCK_P)))
        point = block * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
        return image, point, point < grid.points, tl.arange(0, LANES).to(INDEX)[None, :]


@triton.jit
def _own_tap(taps):
    """This thread's, of a point that is spread."""
    own = taps[0]
    for tap in tl.static_range(1, len(taps)):
        own = tl.where(tl.arange(0, own.numel) % len(taps) == tap, taps[tap], own)
    return (own,)


@triton.jit
def _sum_of_spread(share, exists, SPREAD: tl.constexpr):
    """Each point's sum, and the threads that store it."""
    if SPREAD > 1:
        shares = share.reshape(share.numel // SPREAD, SPREAD)
        share = tl.broadcast_to(tl.sum(shares, 1, keep_dims=True), shares.shape).reshape(share.numel)
        exists &= tl.arange(0, share.numel) % SPREAD == 0
    return share, exists


@triton.jit
def _locate(
    grid, image, point, exists,
    COMPUTE: tl.constexpr, TAPS: tl.constexpr, PADDING: tl.constexpr, SPREAD: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """`_taps` of every axis, one after another."""
    coordinates = grid.data + (image * grid.image_stride + point * grid.point_stride)
    pixels, weights, slopes = (), (), ()
    for axis in tl.static_range(len(grid.sizes)):
        at = tl.cast(len(grid.sizes) - 1 - axis, point.dtype) * grid.coordinate_stride
        coordinate = convert(tl.load(coordinates + at, exists, 0.0), COMPUTE)
        taps = _taps(coordinate, grid.sizes[axis], grid.aligns_corners != 0, TAPS, PADDING, BACKWARD)
        if SPREAD > 1 and axis == len(grid.sizes) - 1:
            taps = _own_tap(taps[0]), _own_tap(taps[1]), _own_tap(taps[2])
        pixels, weights, slopes = pixels + taps[0], weights + taps[1], slopes + taps[2]
    return pixels, weights, slopes


@triton.jit
def _corners(images, grid, image, exists, pixels, TAPS: tl.constexpr):
    """The offset of each corner, and whether it lies inside. The last axis changes fastest."""
    places, inside = (image * images.image_stride,), (exists,)
    for axis in tl.static_range(len(grid.sizes)):
        more_places, more_inside = (), ()
        for corner in tl.static_range(TAPS**axis):
            for tap in tl.static_range(axis * TAPS, min(axis * TAPS + TAPS, len(pixels))):
                pixel = pixels[tap]
                more_places = more_places + (places[corner] + pixel.to(image.dtype) * images.strides[axis],)
                more_inside = more_inside + (inside[corner] & (pixel >= 0) & (pixel < grid.sizes[axis]),)
        places, inside = more_places, more_inside
    return places, inside


@triton.jit
def _corner_weights(weights, slopes, TAPS: tl.constexpr, BY_AXIS: tl.constexpr):
    """The weight of each corner, or its derivative by the coordinate BY_AXIS."""
    products = (tl.zeros_like(weights[0]) + 1,)
    for axis in tl.static_range((len(weights) + TAPS - 1) // TAPS):
        more = ()
        for corner in tl.static_range(TAPS**axis):
            for tap in tl.static_range(axis * TAPS, min(axis * TAPS + TAPS, len(weights))):
                more = more + (products[corner] * (slopes[tap] if axis == BY_AXIS else weights[tap]),)
        products = more
    return products


@triton.jit
def gems_grid_sample(
    out, x, grid, channels, chunk,
    TAPS: tl.constexpr, PADDING: tl.constexpr, COMPUTE: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_P: tl.constexpr, LANES: tl.constexpr, SPREAD: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """`out` is contiguous. A program takes `chunk` steps of UNROLL * LANES channels."""
    image, point, exists, lanes = _points(grid, INDEX, BLOCK_P, LANES, SPREAD)
    pixels, weights, slopes = _locate(grid, image, point, exists, COMPUTE, TAPS, PADDING, SPREAD, False)
    places, inside = _corners(x, grid, image, exists, pixels, TAPS)
    products = _corner_weights(weights, slopes, TAPS, -1)
    out += image * channels * grid.points + point
    start = tl.program_id(1) * chunk
    for step in range(start, tl.minimum(start + chunk, tl.cdiv(channels, UNROLL * LANES))):
        totals = ()
        for k in tl.static_range(UNROLL):
            channel, total = (step * UNROLL + k) * LANES + lanes, 0.0
            # Spare single channels repeat the last one, which costs less than a second mask.
            plane = x.data + (tl.minimum(channel, channels - 1) if LANES == 1 else channel) * x.channel_stride
            for corner in tl.static_range(len(places)):
                wanted = inside[corner] if LANES == 1 else inside[corner] & (channel < channels)
                total = total + convert(tl.load(plane + places[corner], wanted, 0.0), COMPUTE) * products[corner]
            totals = totals + (total,)
        for k in tl.static_range(UNROLL):
            channel = (step * UNROLL + k) * LANES + lanes
            result, stores = _sum_of_spread(totals[k], exists, SPREAD)
            tl.store(out + channel * grid.points, convert(result, out.dtype.element_ty), stores & (channel < channels))


@triton.jit
def gems_grid_sample_backward(
    x_grad, grid_grad, grad, x, grid, channels,
    TAPS: tl.constexpr, PADDING: tl.constexpr, COMPUTE: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_P: tl.constexpr, LANES: tl.constexpr, SPREAD: tl.constexpr,
):  # fmt: skip
    """`x_grad` is zeroed, or None. `grid_grad` is contiguous. `grad` has one spatial dim, of the points."""
    image, point, exists, lanes = _points(grid, INDEX, BLOCK_P, LANES, SPREAD)
    pixels, weights, slopes = _locate(grid, image, point, exists, COMPUTE, TAPS, PADDING, SPREAD, True)
    places, inside = _corners(x, grid, image, exists, pixels, TAPS)
    if x_grad is not None:
        targets = _corners(x_grad, grid, image, exists, pixels, TAPS)[0]
        products = _corner_weights(weights, slopes, TAPS, -1)
    grads = grad.data + (image * grad.image_stride + point * grad.strides[0])
    zero, sums = tl.zeros((point + lanes).shape, COMPUTE), ()
    for _ in tl.static_range(len(places)):
        sums = sums + (zero,)
    for step in range(tl.cdiv(channels, LANES)):
        channel = step * LANES + lanes
        wanted = exists if LANES == 1 else exists & (channel < channels)
        upstream = convert(tl.load(grads + channel * grad.channel_stride, wanted, 0.0), COMPUTE)
        if TAPS > 1:
            plane, added = x.data + channel * x.channel_stride, ()
            for corner in tl.static_range(len(places)):
                value = tl.load(plane + places[corner], inside[corner] & wanted, 0.0)
                added = added + (sums[corner] + upstream * convert(value, COMPUTE),)
            sums = added
        if x_grad is not None:
            target = x_grad.data + channel * x_grad.channel_stride
            for corner in tl.static_range(len(places)):
                share = upstream * products[corner]
                tl.atomic_add(target + targets[corner], share, inside[corner] & wanted, sem="relaxed")
    rank: tl.constexpr = len(grid.sizes)
    for axis in tl.static_range(rank):
        derivatives, total = _corner_weights(weights, slopes, TAPS, axis), zero
        for corner in tl.static_range(len(places)):
            total += tl.where(inside[corner], sums[corner], 0.0) * derivatives[corner]
        if LANES > 1:
            total = tl.sum(total, 1, keep_dims=True)
        total, stores = _sum_of_spread(total, exists, SPREAD)
        at = (image * grid.points + point) * rank + (rank - 1 - axis)
        tl.store(grid_grad + at, convert(total, grid_grad.dtype.element_ty), stores)
