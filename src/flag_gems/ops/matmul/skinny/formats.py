"""The formats of a weight [N, K], and how a kernel reads a tile of each.

Dense: floats, or int8 with a scale for each row.

Int4, as CUDA's `_convert_weight_to_int4pack` packs it: int32 words [N / 8, K / (32 * WORDS), 8, 4, WORDS], where WORDS
is 1, 2 or 4. Nibble `j + 4 * h` of the word [n // 8, c, n % 8, t, w] is q[n, 32 * (c * WORDS + w) + 8 * j + 2 * t + h].
That is the order in which a thread holds an operand of an `mma` instruction. The scales are bfloat16 pairs
[K / GROUP, N, 2], and the weight is `(q - 8) * scale + zero`, rounded to bfloat16.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flag_gems.runtime.planning.operands import TensorSpec


class Weight(NamedTuple):
    values: TensorSpec  # [N, K], or int4's words
    scales: TensorSpec | None = None
    bias: TensorSpec | None = None

    @property
    def is_int4(self) -> bool:
        return self.values.ndim == 4

    @property
    def rows(self) -> int:
        return self.values.shape[0] * (8 if self.is_int4 else 1)

    @property
    def words(self) -> int:
        """WORDS, or 0 for a dense weight."""
        return self.values.shape[3] if self.is_int4 else 0

    @property
    def group(self) -> int:
        """GROUP, or 0 for a dense weight."""
        return 32 * self.words * self.values.shape[1] // self.scales.shape[0] if self.is_int4 and self.scales else 0

    @property
    def pairs(self) -> TensorSpec:
        """Int4's scales and zeros as int32 [K / GROUP, N]."""
        assert self.scales is not None
        index, shape, offset = self.scales.operand_index, self.scales.shape[:2], self.scales.byte_offset
        return TensorSpec(index, shape, (self.rows, 1), torch.int32, self.scales.aligned, False, offset)


@triton.jit
def row_offset(row, stride, WORDS: tl.constexpr):
    if WORDS:
        return (row // 8).to(tl.int64) * stride + row % 8 * (4 * WORDS)
    else:
        return row.to(tl.int64) * stride


@triton.jit
def int4_tile(rows, scales, scale_stride, start, K, BLOCK_K: tl.constexpr, WORDS: tl.constexpr, GROUP: tl.constexpr):
    """[len(rows), BLOCK_K] in bfloat16, with zeros past K. `scales` points to pairs, as int32."""
    N: tl.constexpr = rows.shape[0]
    SPAN: tl.constexpr = GROUP if GROUP < BLOCK_K else BLOCK_K
    word = tl.arange(0, BLOCK_K // 8)[None, :]
    chunk = start // (32 * WORDS) + word // (4 * WORDS)
    words = tl.load(rows[:, None] + (chunk * (32 * WORDS) + word % (4 * WORDS)), chunk < K // (32 * WORDS), 0)
    words = words.reshape(N, BLOCK_K // (32 * WORDS), 4, WORDS)
    # Two nibbles at a time become the mantissas of two bfloat16 numbers, 128 + q.
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)) & 0x000F000F | 0x43004300
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    values = values.permute(0, 1, 3, 4, 5, 2, 6).reshape(N, BLOCK_K // SPAN, SPAN)
    group = start // GROUP + tl.arange(0, BLOCK_K // SPAN)[None, :]
    both = tl.load(scales[:, None] + group * scale_stride[:, None], group < K // GROUP, 0)
    scale = both.to(tl.int16).to(tl.bfloat16, bitcast=True)[:, :, None]
    zero = (both >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)[:, :, None]
    return tl.fma(values - tl.full((), 136, tl.bfloat16), scale, zero).reshape(N, BLOCK_K)
