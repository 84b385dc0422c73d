"""Dropout in the warp-specialised kernels, with the mask of `dropout_mask.py` or with cuDNN's.

Drawing cuDNN's very mask lets either pass be stock's, and a seed gives stock's run. Each weight takes 16 bits of
Philox4x32-7, and is kept if they are at most 65536 * (1 - probability). For query i and key j:

    counter = (offset / 4 + 8 * flat_head + j % 8,  j / 16 * ceil(queries / 16) + i / 16)
    word = i / 8 % 2 * 2 + j / 8 % 2;  half = i % 2

So the even rows of eight share their bits, as do the odd ones, and a warp's 16 x 128 tile needs only two calls a lane.
The kernels only zero weights. They apply 1 / (1 - probability) to their results.
"""

from __future__ import annotations

import torch
import triton.language as tl

from flag_gems.ops.attention import dropout_mask
from flag_gems.runtime.adapters import gluon
from flag_gems.runtime.adapters.gluon import gl
from flag_gems.vendors.nvidia.hopper.ops.attention import pipeline

# NVIDIA does not document the mask, so it is drawn only for releases that the tests have compared it with.
_COMPARED_CUDNN = (91900,)
_LANES = gl.constexpr(gl.BlockedLayout([1, 1, 1, 1, 1], [1, 8, 4, 1, 1], [4, 1, 1, 1, 1], [4, 3, 2, 1, 0]))


def knows_cudnns_mask() -> bool:
    """Without cuDNN, as when cross-compiling, there is no other mask to differ from."""
    return torch.backends.cudnn.version() in (None, *_COMPARED_CUDNN)  # type: ignore[no-untyped-call]


@gluon.jit
def kept_share(dropout):
    if dropout is False:
        return 1.0
    else:
        return (1 - dropout.probability).to(gl.float32)


@gluon.jit
def _along(SIZE: gl.constexpr, DIM: gl.constexpr):
    """An index along one dim of (warp, lane / 4, lane % 4, block of 16 columns, element of that block)."""
    return _expand(gl.arange(0, SIZE, _sliced(DIM)), DIM)


@gluon.constexpr_function
def _sliced(dim):
    layout = _LANES.value
    for other in reversed(range(5)):
        layout = layout if other == dim else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def _expand(x, DIM: gl.constexpr):
    for other in gl.static_range(5):
        if other != DIM:
            x = gl.expand_dims(x, other)
    return x


@gluon.jit
def draw(dropout, state, flat_head, queries, first, start, BY_KEYS: gl.constexpr):
    """The argument of `is_kept` for the tile whose rows start at `first`, and its columns at `start`.

    For cuDNN's mask that is 16 bits in each lane, by (call, word, half). They need no scores, so they overlap a wgmma.
    """
    if dropout is False:
        return ()
    elif not dropout.is_cudnns:
        return dropout_mask.head_key(state, flat_head)
    else:
        seed, offset = state
        warp, quad, pair = _along(4, 0), _along(8, 1), 2 * _along(4, 2)
        limit = gl.minimum((kept_share(dropout) * 65536).to(gl.uint32), 65535)
        bits = gl.zeros([4, 8, 4, 1, 1], gl.uint32, _LANES)
        zero = bits
        for call in gl.static_range(2):
            if BY_KEYS:
                key, block = quad, (first // 16 + warp) * gl.cdiv(queries, 16) + start // 16 + pair + call
            else:
                key, block = pair + call, (start // 16 + quad) * gl.cdiv(queries, 16) + first // 16 + warp
            counter = (offset >> 2) + 8 * flat_head.to(gl.int64) + key
            low, high = zero + counter.to(gl.uint32), zero + (counter >> 32).to(gl.uint32)
            words = tl.philox(seed, low, high, zero + block.to(gl.uint32), zero, 7)
            for word in gl.static_range(4):
                bits |= ((words[word] & 0xFFFF) <= limit).to(gl.uint32) << (8 * call + 2 * word)
                bits |= (words[word] <= (limit << 16 | 0xFFFF)).to(gl.uint32) << (8 * call + 2 * word + 1)
        return (bits,)


@gluon.jit
def is_kept(x, dropout, drawn, first, start, BY_KEYS: gl.constexpr):
    """The mask of the accumulator `x`, which has up to 128 columns."""
    if not dropout.is_cudnns:
        rows, columns = pipeline.indices(x, first, start)
        return dropout_mask.is_kept(dropout, drawn, columns if BY_KEYS else rows, rows if BY_KEYS else columns)
    else:
        BLOCKS: gl.constexpr = x.shape[1] // 16
        quad, within, block, element = _along(8, 1), _along(4, 2), _along(BLOCKS, 3), _along(8, 4)
        lower, right, odd = element >> 2, element >> 1 & 1, element & 1  # 8 rows down; 8 columns on; 1 column on
        if BY_KEYS:
            bits, bit = _from_lane(drawn[0], 4 * quad + block // 2), block % 2 * 8 + 4 * right + 2 * lower + odd
        else:
            bits = _from_lane(drawn[0], 4 * block + within) >> (quad & 1).to(gl.uint32)
            bit = 8 * odd + 4 * lower + 2 * right
        kept = (bits & (1 << bit).to(gl.uint32) != 0).reshape([4, 8, 4, BLOCKS, 2, 2, 2]).permute([0, 4, 1, 3, 5, 2, 6])
        return gl.convert_layout(kept.reshape(x.shape), x.type.layout, assert_trivial=True)


@gluon.jit
def _from_lane(bits, lane):
    shuffle: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(shuffle, "=r,r,r", [bits, lane], gl.uint32, is_pure=False, pack=1)
