"""What the planners need to describe a call to the warp-specialised kernels: parts, descriptors and the window."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention import tiles
from flag_gems.ops.attention.problem import Attention, has_aligned_rows
from flag_gems.ops.attention.spans import is_copied
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.runtime.adapters.gluon import gl
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Descriptor, TensorSpec
from flag_gems.vendors.nvidia.hopper.ops.attention.work_items import FAR

ROWS = 64  # of one warpgroup's wgmma
_LEAST_PACKED_BYTES = 128 * 1024  # TMA may touch this much of a tensor that a descriptor declares to be larger
_LAYOUTS = {
    width: gl.NVMMASharedLayout(swizzle_byte_width=min(2 * width, 128), element_bitwidth=16, rank=5)
    for width in (16, 32, 64, 128)
}


class Widths(NamedTuple):
    """The columns of each part of a head: see `parts.py`."""

    qk: tuple[int, ...]
    v: tuple[int, ...]

    @property
    def total(self) -> int:
        return sum(self.qk) + sum(self.v)


def _split(size: int) -> tuple[int, ...]:
    whole, rest = divmod(size, 64)
    return (64,) * whole + (tiles.padded(rest),) if whole and 0 < rest <= 32 else (64,) * cdiv(size, 64)


def widths_of(a: Attention) -> Widths:
    qk, v = _split(a.q.shape[3]), _split(a.v.shape[3])
    if v[-1] != qk[-1]:  # dV is stored through the buffers of dK
        v = (64,) * len(v)
    return Widths((128,), (128,)) if qk == v == (64, 64) else Widths(qk, v)


def _suits_tma(a: Attention) -> bool:
    """Whether any mask tensor can be loaded in tiles, which start at aligned keys, and only has to be added."""
    if a.bias is None:
        return True
    is_simple = a.bias.dtype is a.q.dtype and a.window_left is None and a.without_bias().is_plain
    return is_simple and (has_aligned_rows(a.bias) or is_copied(a.bias))


def fits(p: PlanBuilder, a: Attention, *others: TensorSpec) -> bool:
    """Whether the Gluon kernels can take this call. They load padding keys, which `seqused_k` alone rules out."""
    if not p.capabilities.gluon or a.q.itemsize != 2 or not _suits_tma(a):
        return False
    if a.dropout is not None and a.dropout.equals(1):  # the results are divided by the share that is kept
        return False
    if a.lengths.seqused_k is not False and a.lengths.leftpad_k is False:
        return False
    tensors = a.q, a.k, a.v, *others
    if a.lengths.cu_seqlens_q is not False and any(2 * each.numel < _LEAST_PACKED_BYTES for each in tensors):
        return False
    return min(a.q.shape[3], a.v.shape[3]) > 32 and all(map(tiles.suits_tma, tensors))


def descriptors(a: Attention, x: TensorSpec, widths: tuple[int, ...], rows: int = ROWS) -> tuple[Descriptor, ...]:
    """One for the main parts of `x`, and one for a narrower last part. See `work_items.py` for packed sequences."""
    strides = [stride or x.shape[3] for stride in strides_of(x)]
    if a.lengths.cu_seqlens_q is False:
        x = x.as_strided((1, *x.shape), (strides[0], *strides))
    else:
        far, (_, heads, tokens, size), step = FAR.value, x.shape, strides[2]
        x = x.as_strided((far + 1, tokens + 1, heads, far, size), (2**64 // far - step, step, *strides[1:]))
    return tuple(Descriptor(x, (1, 1, 1, rows, width), _LAYOUTS[width]) for width in dict.fromkeys(widths))


def bias_descriptor(a: Attention, queries: int, keys: int) -> Descriptor | Literal[False]:
    """For tiles of that size. A broadcast dim keeps its stride of 0."""
    if a.bias is None:
        return False
    bias = a.bias.as_strided((1, *a.bias.shape), (0, *strides_of(a.bias)[:3], 1))
    return Descriptor(bias, (1, 1, 1, queries, keys), _LAYOUTS[keys])


def inputs(a: Attention, widths: Widths, q_rows: int, kv_rows: int) -> tuple[tuple[Descriptor, ...], ...]:
    """The descriptors of Q, K and V."""
    k, v = descriptors(a, a.visible(a.k), widths.qk, kv_rows), descriptors(a, a.visible(a.v), widths.v, kv_rows)
    return descriptors(a, a.q, widths.qk, q_rows), k, v


def common_arguments(a: Attention, widths: Widths) -> dict[str, Any]:
    """A window that has no right side gets a distant one, so that a causal mask selects no variant."""
    window = (a if a.window_right is not None else replace(a, window_right=2**29)).window()
    return dict(
        scoring=a.without_bias().scoring()._replace(plain=a.is_plain),
        window=window,
        QK_PARTS=len(widths.qk),
        V_PARTS=len(widths.v),
        num_warps=4,
        enable_reflect_ftz=True,  # keeping denormal weights would triple the cost of `exp2`
    )


def most_stages(p: PlanBuilder, held_columns: int, stored: tuple[int, ...], consumers: int, stage_bytes: int) -> int:
    """The stages that fit beside each consumer's `held_columns` and its buffers for storing a tile of `stored`."""
    taken = 2 * consumers * ROWS * (held_columns + sum(set(stored)))
    return (p.hardware.shared_memory - taken - 1024) // stage_bytes
