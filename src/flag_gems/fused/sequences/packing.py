"""Between sequences laid end to end, (tokens, D), and a padded batch, (B, longest, D). Each is the other's gradient.

A program moves a tile of one sequence, whose start it finds by summing the lengths before it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import maths
from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import differentiable
from flag_gems.fused.rows import as_rows, tile
from flag_gems.fused.sequences import reference
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import ANY_FP8, REAL
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

Spec = TensorSpec
_DECLARATION: dict[str, Any] = dict(name="pack_seq", dtypes=REAL, opinfos=[])


class _Sizes(NamedTuple):
    tokens: Opaque
    longest: Opaque
    width: int


@triton.jit
def gems_pack_seq(padded, flat, lengths, pad, sizes, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Writes `padded`, or without a `pad`, `flat`."""
    across, down = tl.cdiv(sizes.width, BLOCK), tl.cdiv(sizes.longest, ROWS)
    program = tl.program_id(0)
    sequence = program // across // down
    step, col = program // across % down * ROWS + tl.arange(0, ROWS), program % across * BLOCK + tl.arange(0, BLOCK)
    before = tl.zeros((512,), tl.int64)
    for start in range(0, sequence, 512):
        earlier = start + tl.arange(0, 512)
        before += tl.load(lengths + earlier, earlier < sequence, 0)
    token = tl.sum(before) + step
    in_batch = (step < sizes.longest)[:, None] & (col < sizes.width)[None, :]
    is_token = in_batch & ((step < tl.load(lengths + sequence)) & (token >= 0) & (token < sizes.tokens))[:, None]
    slots = tile(padded, sequence.to(tl.int64) * sizes.longest + step, col)
    if pad is None:
        tl.store(tile(flat, token, col), tl.load(slots, is_token), is_token)
    else:
        values = tl.load(tile(flat, token, col), is_token)
        tl.store(slots, tl.where(is_token, values, maths.convert(pad, values.dtype)), in_batch)


def _move(p: PlanBuilder, padded: Spec, flat: Spec, lengths: Spec, pad: Number | None) -> None:
    (count, longest, width), is_integer = padded.shape, lengths.dtype in (torch.int32, torch.int64)
    valid(is_integer and lengths.shape == (count,), "lengths must be int32 or int64, one for each sequence")
    if padded.numel:
        block = min(next_power_of_2(width), 1024)
        height = min(max(16384 // flat.itemsize // block, 1), max(next_power_of_2(longest), 4))
        p.launch(
            gems_pack_seq, count * cdiv(longest, height) * cdiv(width, block),
            padded=as_rows(padded), flat=as_rows(flat), lengths=Opaque(contiguous(p, lengths)), pad=pad,
            sizes=_Sizes(Opaque(flat.shape[0]), Opaque(longest), width), ROWS=height, BLOCK=block,
        )  # fmt: skip


@op(
    "flag_gems::pad_sequences(Tensor x, Tensor lengths, SymInt longest, Scalar pad) -> Tensor",
    reference=reference.pad_sequences,
    **_DECLARATION,
)
def plan_pad(p: PlanBuilder, x: Spec, lengths: Spec, longest: int, pad: Number) -> Spec:
    valid(x.ndim == 2 and longest >= 0, "the input must be (tokens, D)")
    valid(pad.fits(x.dtype), "pad_value does not fit the dtype")
    out = p.empty((lengths.numel, longest, x.shape[1]), x.dtype)
    _move(p, out, x, lengths, pad)
    return out


@op(
    "flag_gems::unpad_sequences(Tensor padded, Tensor lengths, SymInt total) -> Tensor",
    reference=reference.unpad_sequences,
    **_DECLARATION,
)
def plan_unpad(p: PlanBuilder, padded: Spec, lengths: Spec, total: int) -> Spec:
    valid(padded.ndim == 3 and total >= 0, "the input must be (B, longest, D)")
    out = p.empty((total, padded.shape[2]), padded.dtype)
    _move(p, padded, out, lengths, None)
    return out


def _save(ctx: Any, result: Tensor, x: Tensor, lengths: Tensor, *rest: Any) -> None:
    ctx.save_for_backward(lengths)
    ctx.size = x.shape[-2]


_pad: Any = differentiable(
    "pad_sequences",
    lambda x, lengths, longest, pad: x.new_empty((lengths.shape[0], longest, x.shape[1])),
    _save,
    lambda ctx, grad: (_unpad(grad, *ctx.saved_tensors, ctx.size), None, None, None),
)
_unpad: Any = differentiable(
    "unpad_sequences",
    lambda padded, lengths, total: padded.new_empty((total, padded.shape[2])),
    _save,
    lambda ctx, grad: (_pad(grad, *ctx.saved_tensors, ctx.size, 0), None, None),
)


def _longest_and_total(lengths: Tensor) -> tuple[int, int]:
    """Waits for the device."""
    sizes = lengths.tolist() if lengths.ndim == 1 else [-1]
    if min(sizes, default=0) < 0:
        raise ValueError("lengths must be 1-d, and none may be negative")
    return max(sizes, default=0), sum(sizes)


def pack_seq_triton(
    x: Tensor, lengths: Tensor, pad_value: float = -math.inf, block_t: int = 64, block_d: int = 64
) -> Tensor:
    """Sequences laid end to end, (tokens, ...), as a padded batch (B, longest, ...). The block sizes change nothing.

    An fp8 dtype without infinities is padded with its lowest number in the place of -inf.
    """
    longest, total = _longest_and_total(lengths)
    if total > len(x):
        raise ValueError(f"the lengths add up to {total}, but there are only {len(x)} tokens")
    rows = x[:total].reshape(total, math.prod(x.shape[1:]))
    if x.dtype in ANY_FP8:  # moved as bytes, which needs no fp8 hardware
        most = math.inf if x.dtype is torch.float8_e5m2 else torch.finfo(x.dtype).max
        byte = torch.tensor(float(pad_value), device="cpu").clamp(-most, most).to(x.dtype).view(torch.uint8).item()
        out = _pad(rows.view(torch.uint8), lengths, longest, byte).view(x.dtype)
    else:
        out = _pad(rows, lengths, longest, pad_value)
    return out.view(len(lengths), longest, *x.shape[1:])


def unpack_seq_triton(packed_tensor: Tensor, lengths: Tensor, block_t: int = 64, block_d: int = 64) -> Tensor:
    """The inverse of `pack_seq_triton`."""
    (longest, total), (count, room, *rest) = _longest_and_total(lengths), packed_tensor.shape
    if longest > room:
        raise ValueError(f"a length is {longest}, but the batch has only {room} steps")
    rows = packed_tensor.reshape(count, room, math.prod(rest))
    if rows.dtype in ANY_FP8:
        return _unpad(rows.view(torch.uint8), lengths, total).view(rows.dtype).view(total, *rest)
    return _unpad(rows, lengths, total).view(total, *rest)
