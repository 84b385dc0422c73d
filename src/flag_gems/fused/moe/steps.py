"""The steps of a dropless MoE, for planners: sort (token, choice) pairs by expert, permute, GEMM, gate, unpermute.

T tokens choose k of E experts. `places` (T, k) holds each pair's row in the sorted order, or -1, and `ends` the end of
each expert's rows. No step waits for the host.
"""

from __future__ import annotations

import contextlib

import torch

from flag_gems.engines.elementwise import contiguous, fill
from flag_gems.engines.layout import cdiv
from flag_gems.fused.moe import kernels
from flag_gems.fused.moe.gate import Gate, gate_code
from flag_gems.fused.moe.sort import ID_DTYPES, Order, counting_sort
from flag_gems.fused.rows import as_rows
from flag_gems.ops.matmul.gemm import as_batch
from flag_gems.ops.matmul.grouped import Groups, portable_groups
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import Decline, supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec
DTYPES = (*HALVES, torch.float32)
MOST_EXPERTS = 1024
OPERANDS = "Tensor x, Tensor w1, Tensor w2, Tensor weights, Tensor ids"
BLOCK = 1024


def check_experts(x: Spec, w1: Spec, w2: Spec, weights: Spec, ids: Spec, gate: Gate, *biases: Spec | None) -> None:
    valid(x.ndim == ids.ndim == 2 and w1.ndim == w2.ndim == 3, "an operand has the wrong number of dims")
    experts, hidden, inner = w2.shape
    fits = x.shape[1] == hidden and w1.shape == (experts, gate.parts * inner, hidden)
    valid(fits, "w1 must be (E, 2I, H), and w2 (E, H, I)")
    for bias, w in zip(biases, (w1, w2)):
        valid(bias is None or (bias.shape == w.shape[:2] and bias.dtype in FLOATS), "a bias does not fit its weights")
    valid(weights.shape == ids.shape and ids.shape[0] == x.shape[0], "weights and ids must be (tokens, k)")
    valid(x.dtype in FLOATS and weights.dtype in FLOATS, "the input and the router's weights must be floating point")
    valid(ids.dtype in ID_DTYPES, "expert ids must be int32, int64 or uint32")
    supported(experts <= MOST_EXPERTS, "too many experts")
    supported(x.dtype in DTYPES, "dtype float64")


def dense(p: PlanBuilder, x: Spec | None) -> Spec | None:
    return x and contiguous(p, x)


def sort_by_expert(p: PlanBuilder, ids: Spec, experts: int, local_ids: Spec | None = None) -> tuple[Spec, Spec]:
    places, ends = p.empty(ids.shape, torch.int32), p.empty((experts,), torch.int32)
    counting_sort(p, Order(places, ends), ids, experts, local_ids=local_ids)
    return places, ends


def permute(
    p: PlanBuilder, x: Spec, places: Spec, weights: Spec | None = None, out: Spec | None = None, pairs: int = 1
) -> Spec:
    """Copies each token's row to its k places in the sorted order. `pairs` is that of `word_order`."""
    (tokens, k), n = places.shape, x.shape[1]
    out = out or p.empty((places.numel, n), x.dtype)
    p.launch(
        kernels.gems_moe_permute, (tokens, cdiv(n, BLOCK)),
        out=as_rows(out), x=as_rows(x), places=Opaque(dense(p, places)), weights=Opaque(dense(p, weights)), n=n,
        CHOICES=k, PAIRS=pairs, BLOCK=BLOCK,
    )  # fmt: skip
    return out


def sum_choices(
    p: PlanBuilder, out: Spec, y: Spec, k: int, places: Spec | None = None, weights: Spec | None = None,
    bias: Spec | None = None, ids: Spec | None = None,
) -> Spec:  # fmt: skip
    tokens, n = out.shape
    p.launch(
        kernels.gems_moe_unpermute, (tokens, cdiv(n, BLOCK)),
        out=as_rows(out), x=as_rows(y), places=Opaque(dense(p, places)), weights=Opaque(dense(p, weights)),
        bias=dense(p, bias), ids=Opaque(bias and dense(p, ids)), n=n,
        CHOICES=k, COMPUTE=compute_type(out.dtype), BLOCK=BLOCK,
    )  # fmt: skip
    return out


def unpermute(
    p: PlanBuilder, y: Spec, places: Spec, weights: Spec | None, bias: Spec | None = None, ids: Spec | None = None
) -> Spec:
    """For each token, the weighted sum of the rows at its k places."""
    tokens, k = places.shape
    return sum_choices(p, p.empty((tokens, y.shape[1]), y.dtype), y, k, places, weights, bias, ids)


def gate_rows(
    p: PlanBuilder, gate_up: Spec, gate: Gate, bias: Spec | None = None, places: Spec | None = None,
    ids: Spec | None = None,
) -> Spec:  # fmt: skip
    """A bias needs `places` and `ids`."""
    rows, n = gate_up.shape[0], gate_up.shape[1] // gate.parts
    hidden = p.empty((rows, n), gate_up.dtype)
    p.launch(
        kernels.gems_moe_gate, (rows, cdiv(n, BLOCK)),
        hidden=hidden, gate_up=gate_up, places=Opaque(bias and places), bias=dense(p, bias),
        ids=Opaque(bias and dense(p, ids)), n=n, code=gate_code(gate), BLOCK=BLOCK,
    )  # fmt: skip
    return hidden


def grouped_gemm(p: PlanBuilder, a: Spec, b: Spec, ends: Spec) -> Spec:
    """aten's `_grouped_mm`, by the best planner that takes the layout. The result is contiguous."""
    by_depth = b.ndim == 2
    if a.numel and b.numel and b.shape[-1] * b.itemsize % 16 == 0:
        for planner in get_backend_state().planners("_grouped_mm"):
            with contextlib.suppress(Decline):
                return planner(p, a, b, ends, None, None)
    out = p.empty((*(ends.shape if by_depth else ()), a.shape[0], b.shape[-1]), a.dtype)
    if a.numel and b.numel:
        portable_groups(p, Groups(as_batch(out), as_batch(a), as_batch(b), ends, by_depth))
    else:
        fill(p, out, 0.0)
    return out
