"""`FusedGemm`: a matmul whose result never reaches memory, as an op's own epilogue consumes it block by block.

The portable kernel is the blocked matmul of ops/matmul/tiled.py. An architecture passes its own `Launcher`, and calls
the same epilogues. An epilogue is a jit function `(results, inputs, operands, block)`:

- `results` has a block of `a @ b` for each of `bs`, rounded to the operands' dtype as a matmul of its own would be.
- `inputs` has the same block of each of the matrices `FusedGemm.inputs`.
- `block` says where they lie. It is as wide as the launcher's tile, divided by the number of `bs`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv, index_type
from flag_gems.ops.matmul.gemm import as_batch, strides_of
from flag_gems.ops.matmul.mm import check_operands
from flag_gems.ops.matmul.tiled import accumulate_steps, locate_tile, precision_of
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

DTYPES = (torch.bfloat16, torch.float32)  # the epilogues count on float32's range
_BLOCK_M, _BLOCK_N = tl.constexpr(64), 128
_WAVE_M, _WAVE_N = 128, 256  # the tile by which the heuristics count waves


class Matrix(NamedTuple):
    """A kernel argument: a matrix with contiguous rows."""

    data: TensorSpec
    pitch: int


class Block(NamedTuple):
    rows: tl.tensor  # 1-d
    columns: tl.tensor  # 1-d
    number: tl.tensor  # of its tile, along N
    M: tl.tensor
    N: tl.tensor


class FusedGemm(NamedTuple):
    name: str
    a: TensorSpec  # [M, K]
    bs: tuple[TensorSpec, ...]  # one or two of [K, N]
    epilogue: triton.JITFunction
    operands: tuple[object, ...]  # a named tuple for the epilogue
    inputs: tuple[Matrix, ...] = ()
    # With one of `bs`, it may have either of these:
    terms: tuple[tuple[TensorSpec, TensorSpec], ...] = ()  # pairs whose products are added to `a @ b`
    siblings: tuple[tuple[TensorSpec, Matrix], ...] = ()  # others of `b`, where `operands` is the result's matrix


class Term(NamedTuple):
    a: TensorSpec
    b: TensorSpec
    a_strides: Shape
    b_strides: Shape
    K: int


class Launcher(NamedTuple):
    launch: Callable[[PlanBuilder, FusedGemm], None]
    block_n: int


def _is_aligned(x: Tensor) -> bool:
    pitch, step = x.stride()
    return step == 1 and pitch >= x.shape[1] > 0 and not (pitch | x.storage_offset()) % 8


def is_faster_at(name: str, like: Tensor, dtype: torch.dtype, m: int, widths: Sequence[int], k: int) -> bool:
    """Whether the `FusedGemm` called `name` was measured to beat stock's matmuls and the kernels after them.

    `widths` are those of its results, and `like` is on its device. The heuristics called `matmul_epilogue` answer.
    """
    state = get_backend_state()
    if dtype not in DTYPES or state.vendor is None or not (m and k and all(widths)):
        return False
    sm_count, gluon = state.driver.hardware(like.get_device()).sm_count, state.driver.capabilities.gluon
    waves = cdiv(cdiv(m, _WAVE_M) * sum([cdiv(each, _WAVE_N) for each in widths]), sm_count)
    fill = m * sum(widths) / (waves * sm_count * _WAVE_M * _WAVE_N)
    features = dict(epilogue=name, dtype=dtype, m=m, k=k, waves=waves, fill=fill, gluon=gluon)
    fuses = state.tuning.config("matmul_epilogue", dict(FUSES=False), features)["FUSES"]
    return fuses and not any(each % 8 for each in widths)


def is_faster_fused(name: str, operands: Sequence[Tensor], widths: Sequence[int], k: int) -> bool:
    """As `is_faster_at`, for these matrices, of which `a` comes first. Their rows must be aligned and contiguous."""
    a = operands[0]
    is_faster = is_faster_at(name, a, a.dtype, a.shape[0], widths, k)
    return is_faster and all(each.dtype is a.dtype and _is_aligned(each) for each in operands)


def matrix(x: TensorSpec) -> Matrix:
    supported(x.strides[1] == 1 or x.shape[1] < 2, "a matrix's rows are not contiguous")
    return Matrix(x, x.strides[0])


def result_shape(a: TensorSpec, *bs: TensorSpec) -> tuple[int, int]:
    supported(a.dtype in DTYPES, "the dtype lacks float32's range, or has more than its precision")
    for b in bs:
        check_operands(a, b, 2)
    valid(bs[0].shape == bs[-1].shape, "the weights' shapes differ")
    return a.shape[0], bs[0].shape[1]


@triton.jit
def inside(block):
    return (block.rows < block.M)[:, None] & (block.columns < block.N)[None, :]


@triton.jit
def _pointers(x, block):
    return (x.data + block.rows.to(tl.int64) * x.pitch)[:, None] + block.columns[None, :]


@triton.jit
def store_block(x, block, values):
    tl.store(_pointers(x, block), values, inside(block))


@triton.jit
def load_blocks(inputs, block):
    blocks = ()
    if inputs is not False:
        for i in tl.static_range(len(inputs)):
            blocks += (tl.load(_pointers(inputs[i], block), inside(block), 0.0),)
    return blocks


@triton.jit
def gems_fused_matmul(
    a, bs, a_strides, b_strides, terms, inputs, operands, M, N, K, EPILOGUE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(M, _BLOCK_M), tl.cdiv(N, BLOCK_N), 8)
    rows = tile_m.to(INDEX) * _BLOCK_M + tl.arange(0, _BLOCK_M)
    columns = tile_n.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    results = ()
    for i in tl.static_range(len(bs)):
        acc = accumulate_steps(
            tl.zeros((_BLOCK_M, BLOCK_N), tl.float32), a, bs[i], a_strides, b_strides[i],
            rows, columns, tl.cast(0, INDEX), tl.cdiv(K, BLOCK_K), M, N, K, BLOCK_K, PRECISION,
        )  # fmt: skip
        for j in tl.static_range(0 if terms is False else len(terms)):
            acc = accumulate_steps(
                acc, terms[j].a, terms[j].b, terms[j].a_strides, terms[j].b_strides,
                rows, columns, tl.cast(0, INDEX), tl.cdiv(terms[j].K, BLOCK_K), M, N, terms[j].K, BLOCK_K, PRECISION,
            )  # fmt: skip
        results += (acc.to(a.dtype.element_ty),)
    block = Block(rows, columns, tile_n, M, N)
    EPILOGUE(results, load_blocks(inputs, block), operands, block)


def _launch_portable(p: PlanBuilder, gemm: FusedGemm) -> None:
    a, bs, (m, k) = gemm.a, gemm.bs, gemm.a.shape
    n, block_n = bs[0].shape[1], _BLOCK_N // len(bs)
    terms = [Term(x, y, strides_of(as_batch(x)), strides_of(as_batch(y)), x.shape[1]) for x, y in gemm.terms]
    p.launch(
        gems_fused_matmul, cdiv(m, _BLOCK_M.value) * cdiv(n, block_n),
        a=a, bs=bs, a_strides=strides_of(as_batch(a)), b_strides=[strides_of(as_batch(b)) for b in bs],
        terms=terms or False, inputs=gemm.inputs or False, operands=gemm.operands, M=Opaque(m), N=n, K=k,
        EPILOGUE=gemm.epilogue, BLOCK_N=block_n, BLOCK_K=64 // a.itemsize,
        PRECISION=precision_of(p, a.dtype), INDEX=index_type(a, *bs, *[each for pair in gemm.terms for each in pair]),
        label=gemm.name, num_warps=8, num_stages=3,
    )  # fmt: skip
    for b, operands in gemm.siblings:
        _launch_portable(p, gemm._replace(bs=(b,), operands=operands, siblings=()))


PORTABLE = Launcher(_launch_portable, _BLOCK_N)
