"""The base layer's matmul with the adapter as its last steps of K, so that the result is written once.

    forward:   out = [x, hidden] @ [W, B]^T + bias
    backward:  grad_x = [grad_q, grad_k, grad_v, grad_hidden] @ [W_q; W_k; W_v; A]

Nothing large is concatenated: the K loop goes from one pair of operands to the next. A small kernel first packs the
adapters' operands into one pair in bfloat16. To keep float32's precision it takes each number as high + low, and the
product as high * high + low * high + high * low, which is three times the rank along K.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines.layout import cdiv
from flag_gems.fused.lora import reference
from flag_gems.fused.lora.kernels import pick, remainder
from flag_gems.fused.lora.products import DECLARATION, DTYPES, Specs, bound, slots
from flag_gems.fused.rows import writes
from flag_gems.ops.matmul.epilogue import epilogue_of, finish_and_store
from flag_gems.ops.matmul.gemm import Gemm, as_batch, strides_of
from flag_gems.ops.matmul.tiled import accumulate_steps, locate_tile
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.background.stand_ins import is_rehearsing
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Opaque, Shape, TensorSpec

Pairs = Sequence[tuple[TensorSpec, TensorSpec]]
Launcher = Callable[[PlanBuilder, Gemm, Pairs], None]
_LINES = 128  # that a program packs
_TILE_M, _TILE_N = 128, 256  # by which the heuristics count waves


@triton.jit
def _pack(
    out, source, lines, count, RANK: tl.constexpr, LOW: tl.constexpr, TERMS: tl.constexpr, ALONG_K: tl.constexpr,
):  # fmt: skip
    """`out` is [count, K] if `ALONG_K`, and `source` is then [count, RANK]. Term `LOW` gets the low parts."""
    ranks = tl.program_id(2) * 16 + tl.arange(0, 16)[None, :]
    width: tl.constexpr = (RANK + 15) // 16 * 16
    offsets = lines * RANK + ranks if ALONG_K else ranks.to(tl.int64) * count + lines
    values = tl.load(source + offsets, (lines < count) & (ranks < RANK), 0.0)
    for term in tl.static_range(TERMS):
        ks = (tl.program_id(1) * TERMS + term) * width + ranks
        offsets = lines * (tl.num_programs(1) * TERMS * width) + ks if ALONG_K else ks.to(tl.int64) * count + lines
        tl.store(out + offsets, remainder(values) if term == LOW else values.to(tl.bfloat16), lines < count)


@triton.jit
def gems_lora_pack(
    left, right, hidden, weights, tokens, width,
    RANK: tl.constexpr, TERMS: tl.constexpr, TRANSPOSED: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    lines = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    adapter = tl.program_id(1)
    _pack(left, hidden + adapter.to(tl.int64) * tokens * RANK, lines, tokens, RANK, 1, TERMS, True)
    _pack(right, pick(weights, adapter), lines, width, RANK, 2, TERMS, TRANSPOSED)


def _packed(
    p: PlanBuilder, hidden: TensorSpec, weights: Specs, width: int, transposed: bool, rounds: bool
) -> tuple[TensorSpec, TensorSpec]:
    """[tokens, K] and [K, width]. The second has the weights' layout."""
    (count, tokens, rank), terms = hidden.shape, 1 if rounds else 3
    k = count * terms * cdiv(rank, 16) * 16
    left = p.empty((tokens, k), torch.bfloat16)
    right = p.empty((k, width), torch.bfloat16, (1, k) if transposed else None)
    p.launch(
        gems_lora_pack, (cdiv(max(tokens, width), _LINES), count, cdiv(rank, 16)),
        left=left, right=right, hidden=hidden, weights=slots(weights), tokens=Opaque(tokens), width=width,
        RANK=int(rank), TERMS=terms, TRANSPOSED=transposed, LINES=_LINES,
    )  # fmt: skip
    return left, right


class Product(NamedTuple):
    a: TensorSpec
    b: TensorSpec
    a_strides: Shape
    b_strides: Shape
    K: int


@triton.jit
def gems_lora_matmul(out, strides, products, epilogue, M, N, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    tile_m, tile_n = locate_tile(tl.program_id(0), tl.cdiv(M, BLOCK), tl.cdiv(N, BLOCK), 8)
    rows = tile_m.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    columns = tile_n.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for i in tl.static_range(len(products)):
        each = products[i]
        acc = accumulate_steps(
            acc, each.a, each.b, each.a_strides, each.b_strides, rows, columns,
            tl.cast(0, tl.int64), tl.cdiv(each.K, BLOCK_K), M, N, each.K, BLOCK_K, "native",
        )  # fmt: skip
    finish_and_store(out, strides, acc, epilogue, 0, 0, rows, columns, M, N)


def _launch_portable(p: PlanBuilder, gemm: Gemm, later: Pairs) -> None:
    _, m, n = gemm.out.shape
    products = [Product(a, b, strides_of(a), strides_of(b), a.shape[2]) for a, b in [(gemm.a, gemm.b), *later]]
    p.launch(
        gems_lora_matmul, cdiv(m, 128) * cdiv(n, 128),
        out=gemm.out, strides=strides_of(gemm.out), products=products, epilogue=epilogue_of(gemm), M=Opaque(m), N=n,
        BLOCK=128, BLOCK_K=32, num_warps=8, num_stages=3,
    )  # fmt: skip


@op(
    "flag_gems::lora_matmul(Tensor(a!) out, Tensor[] xs, Tensor[] bases, Tensor? bias, Tensor hidden, "
    "Tensor[] weights, bool transposed, bool rounds) -> ()",
    reference=reference.matmul,
    **DECLARATION,
)
def plan_matmul(
    p: PlanBuilder, out: TensorSpec, xs: Specs, bases: Specs, bias: TensorSpec | None, hidden: TensorSpec,
    weights: Specs, transposed: bool, rounds: bool, *, launch: Launcher = _launch_portable,
) -> None:  # fmt: skip
    """Writes the sum of `bias`, each `xs[i] @ bases[i]` and each `hidden[i] @ weights[i]`."""
    valid(xs and weights and len(xs) == len(bases), "expected a base for each input, and at least one adapter")
    valid(hidden.ndim == 3 and all(each.ndim == 2 for each in (out, *xs, *bases, *weights)), "operands must be 2-d")
    (tokens, width), rank = out.shape, hidden.shape[2]
    pairs = [(x, base.transpose(0, 1) if transposed else base) for x, base in zip(xs, bases)]
    fits = all(x.shape[0] == tokens and base.shape == (x.shape[1], width) for x, base in pairs)
    fits = fits and all(each.shape == ((width, rank) if transposed else (rank, width)) for each in weights)
    valid(fits and hidden.shape[:2] == (len(weights), tokens), "the shapes do not match")
    valid(bias is None or bias.shape == (width,), "the bias has the wrong shape")
    supported(all(each is None or each.dtype is torch.bfloat16 for each in (out, *xs, *bases, bias)), "not bfloat16")
    supported(hidden.dtype in DTYPES and weights[0].dtype in DTYPES, "not float32 or a half type")
    supported(all(each.dtype is weights[0].dtype for each in weights), "mixed dtypes")
    supported(all(each.is_contiguous() and each.numel for each in (hidden, *weights)), "not contiguous, or empty")
    writes(p, out)
    pairs.append(_packed(p, hidden, weights, width, transposed, rounds))
    first, *later = [(as_batch(a), as_batch(b)) for a, b in pairs]
    addend = bias and bias.as_strided((1, tokens, width), (0, 0, bias.strides[0]))
    launch(p, Gemm(as_batch(out), *first, addend), later)


def choices(xs: Sequence[Tensor], bases: Sequence[Tensor], widths: Sequence[int], rank: int) -> Sequence[bool]:
    """Whether results of these widths come sooner from `matmul` than from stock's matmuls and `expand`.

    That is one answer, from the heuristics called `lora_matmul`. A rehearsal gets both if they depend on the number of
    tokens, so that no later length waits for the compiler.
    """
    state, (tokens, depth) = get_backend_state(), xs[0].shape
    if xs[0].dtype is not torch.bfloat16 or state.vendor is None:
        return (False,)
    features = dict(n=sum(widths), k=depth, rank=rank, gluon=state.driver.capabilities.gluon)

    def fuses(m: float, fill: float) -> bool:
        return state.tuning.config("lora_matmul", dict(FUSES=False), dict(features, m=m, fill=fill))["FUSES"]

    if not (fuses(math.inf, 1) and _are_aligned(widths, *xs, *bases)):
        return (False,)
    if is_rehearsing():
        return False, True
    sm_count = state.driver.hardware(xs[0].get_device()).sm_count
    waves = sum(cdiv(cdiv(tokens, _TILE_M) * cdiv(each, _TILE_N), sm_count) for each in widths)
    return (fuses(tokens, tokens * sum(widths) / (waves * sm_count * _TILE_M * _TILE_N)),)


def _are_aligned(widths: Sequence[int], *matrices: Tensor) -> bool:
    counts = [*widths, *(count for each in matrices for count in (each.storage_offset(), each.shape[1]))]
    return all(each.is_contiguous() for each in matrices) and not any(count % 8 for count in counts)


matmul = bound("matmul")
