"""Plans a skinny matmul: its kernel, its tiles and its splits of K."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.ops.matmul.gemm import IN_ORDER, Start, strides_of
from flag_gems.ops.matmul.skinny.formats import Weight
from flag_gems.ops.matmul.skinny.kernels import Dims, Gate, Norm, Tiling, gems_skinny_combine, gems_skinny_matmul
from flag_gems.ops.matmul.split_k import even_split
from flag_gems.ops.matmul.tiled import precision_of
from flag_gems.runtime.declines import supported
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Multiple, Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

MOST_ROWS = 64


class Skinny(NamedTuple):
    """`out = epilogue(norm(x) @ cat(weights).T)`. `out` is contiguous, and the others are along their last dim."""

    out: TensorSpec
    x: TensorSpec  # [M, K]
    weights: Sequence[Weight]
    norm: Norm | None = None  # only if the choice of kernel `folds_norm`
    gate: Gate | None = None
    residual: TensorSpec | None = None


class Choice(NamedTuple):
    """A kernel with the parameters of `gems_skinny_matmul`, and its config."""

    kernel: triton.JITFunction
    config: dict[str, Any]
    block_m: int
    folds_norm: bool
    start: Start


Choose = Callable[[PlanBuilder, TensorSpec, Sequence[Weight]], Choice]


def hinted(value: int) -> int | Multiple:
    """Wide loads of one-byte elements need multiples of 16, and integers are specialised on 8 only."""
    return value if value % 16 else Multiple(value, 16)


def choose_portable(p: PlanBuilder, x: TensorSpec, weights: Sequence[Weight], start: Start = IN_ORDER) -> Choice:
    (m, k), n, first = x.shape, sum(each.rows for each in weights), weights[0]
    itemsize, features = first.values.itemsize, dict(dtype=first.values.dtype, m=m, n=n, k=k)
    if m == 1 and not first.is_int4:
        block_k = min(max(16, next_power_of_2(k)), 2048 if itemsize == 2 and k >= 4096 else 1024)
        default = dict(BLOCK_N=4, BLOCK_K=block_k, SPLITS=1, num_warps=2 if itemsize == 1 else 4)
        return Choice(gems_skinny_matmul, p.config("matvec_projection", default, **features), 1, True, start)
    block_k = 128 if first.is_int4 else (256 if m <= 16 else 128) // x.itemsize
    # A short K is not worth a second launch, unless the weights need converting or there are many rows.
    programs = p.hardware.sm_count * (2 if k >= 8192 or first.scales else 1 if m > 16 else 0)
    splits = min(8, max(1, programs // cdiv(n, 64)))
    default = dict(BLOCK_N=64, BLOCK_K=block_k, SPLITS=splits, num_warps=4, num_stages=3)
    config = p.config("matmul_projection", default, **features)
    return Choice(gems_skinny_matmul, config, max(16, next_power_of_2(m)), False, start)


def _each(tensors: Sequence[TensorSpec | None]) -> Opaque | None:
    supported(len({each and each.dtype for each in tensors}) == 1, "the weights' scales or biases differ in kind")
    return Opaque(tuple(tensors)) if tensors[0] else None


def plan_skinny(p: PlanBuilder, problem: Skinny, choice: Choice) -> None:
    out, x, weights, norm, gate, residual = problem
    (m, k), first = x.shape, weights[0]
    n, stride = sum(each.rows for each in weights), first.values.strides[0]
    layouts = {(each.values.dtype, each.values.shape[1:], each.values.strides, each.group) for each in weights}
    supported(len(layouts) == 1, "the weights differ in format")
    supported(m <= MOST_ROWS, f"more than {MOST_ROWS} rows")
    config, start = dict(choice.config), choice.start
    block_n, block_k, splits = map(config.pop, ("BLOCK_N", "BLOCK_K", "SPLITS"))
    splits, steps = even_split(cdiv(k, block_k), 1 if norm else splits)
    blocks = cdiv(n, block_n)
    partials = p.empty((splits, m, blocks * block_n), torch.float32) if splits > 1 else None
    scales = [each.pairs if each.is_int4 else each.scales for each in weights]
    dims = Dims(
        M=Opaque(m),
        N=Opaque(n),
        K=hinted(k),
        span=hinted(steps * block_k),
        x_stride=strides_of(x)[0],
        weight_stride=hinted(stride),
        residual_stride=Opaque(residual.strides[0] if residual else 0),
    )
    precision = precision_of(p, x.dtype) if x.dtype is torch.float32 else None
    shared = dict(
        out=out,
        partials=partials,
        biases=_each([each.bias for each in weights]),
        counts=Opaque(tuple(each.rows for each in weights)),
        residual=residual,
        dims=dims,
        gate=gate,
        BEGIN=start.begin,
        **start.options,
    )
    p.launch(
        choice.kernel,
        (blocks, splits),
        x=x,
        weights=tuple(each.values for each in weights),
        scales=_each(scales),
        norm=norm,
        tiling=Tiling(*map(constant, (choice.block_m, block_n, block_k, first.words, first.group, precision))),
        **shared,
        **config,
    )
    if partials:
        rows = next_power_of_2(m)
        columns = max(16, 256 // rows)
        p.launch(
            gems_skinny_combine,
            cdiv(n, columns),
            pitch=blocks * block_n,
            scales=None if first.is_int4 else _each(scales),
            SPLITS=splits,
            BLOCK_M=rows,
            BLOCK_N=columns,
            **shared,
        )
