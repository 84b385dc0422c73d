"""An additive mask in the warp-specialised kernels: S = scale * Q K^T + bias.

The producer loads a tile of the mask with TMA only where it may hold something other than zeros. The other tiles run
as if there were no mask. Row maxima are in natural units throughout, because `finfo.min` times log2(e) would overflow.
"""

from __future__ import annotations

from typing import NamedTuple

from flag_gems.ops.attention.scores import LOG2E
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import fence_async_shared, gl, tma_load
from flag_gems.vendors.nvidia.hopper.ops import multistage
from flag_gems.vendors.nvidia.hopper.ops.attention import parts
from flag_gems.vendors.nvidia.hopper.ops.multistage import WGMMA_M, Barriers

_CONSUMERS = gl.constexpr(2)  # a third would lack the registers for a mask


class BiasBuffers(NamedTuple):
    """One tile for each consumer. A second stage gained nothing on an H200."""

    tiles: tuple[gl.shared_memory_descriptor]
    barriers: Barriers


@gluon.jit
def allocate(bias):
    """An empty tuple without a mask."""
    if bias is False:
        return ()
    else:
        return BiasBuffers(parts.make_buffers((bias,), 1, _CONSUMERS), multistage.make_barriers(_CONSUMERS, 1))


@gluon.jit
def is_read(item, start, length, BLOCK: gl.constexpr):
    """Whether the mask matters for the streamed tile at `start`, of `length` tokens in all."""
    return (start < item.clear_start) | (gl.minimum(start + BLOCK, length) > item.clear_stop)


@gluon.jit
def load(bias, buffers, reads, item, head, start, BY_KEYS: gl.constexpr):
    """Loads each consumer's tile if it `is_read`. Returns `reads`, the number of times that it was."""
    if bias is not False:
        BLOCK: gl.constexpr = bias.block_shape[3 if BY_KEYS else 4]
        if is_read(item, start, item.queries if BY_KEYS else item.keys, BLOCK):
            for consumer in gl.static_range(_CONSUMERS):
                own = item.first + consumer * WGMMA_M
                stage, mbar = multistage.producer_acquire(
                    buffers.barriers, reads * _CONSUMERS + consumer, 2 * WGMMA_M * BLOCK
                )
                at = [0, item.batch, head, start if BY_KEYS else own, own if BY_KEYS else start]
                tma_load(bias, at, mbar, buffers.tiles[0].index(stage))
            reads += 1
    return reads


@gluon.jit
def add(product, scoring, buffers, reads, WARPGROUP: gl.constexpr, BY_KEYS: gl.constexpr):
    """The scores of a tile that `is_read`."""
    stage = multistage.consumer_wait(buffers.barriers, reads * _CONSUMERS + WARPGROUP)
    tile = parts.stage_tile(buffers.tiles[0], WARPGROUP)
    if BY_KEYS:
        tile = tile.permute([1, 0])
    s = product * scoring.scale.to(gl.float32) + tile.load(product.type.layout).to(gl.float32)
    fence_async_shared()
    multistage.consumer_release(buffers.barriers, stage)
    return s


@gluon.jit
def unbiased_exp(product, scoring, offset):
    """P for a tile that is not read, with `offset` in base 2. The scale folds into `exp2`."""
    return gl.exp2(product * (scoring.scale.to(gl.float32) * LOG2E) - offset)


@gluon.jit
def unbiased_step(product, scoring, row_max, row_sum):
    """`online_softmax.step` for a tile that is not read."""
    new_max = gl.maximum(row_max, gl.max(product, 1) * scoring.scale.to(gl.float32))
    p = unbiased_exp(product, scoring, gl.maximum(new_max, -2e38)[:, None] * LOG2E)
    rescale = gl.exp2((row_max - new_max) * LOG2E)
    return p, rescale, new_max, row_sum * rescale + gl.sum(p, 1)
