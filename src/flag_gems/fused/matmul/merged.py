"""Several matmuls in one launch: linear layers that share their input, and the sum that is that input's gradient.

Nothing is concatenated. The narrow key and value projections of GQA gain most, as they alone barely fill the device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flag_gems.fused.binding import batch_as_reference, forward_only
from flag_gems.fused.matmul import reference
from flag_gems.fused.matmul.fused_gemm import DTYPES, PORTABLE, FusedGemm, Launcher, matrix, result_shape, store_block
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import TensorSpec

Spec = TensorSpec
_DECLARATION: dict[str, Any] = dict(name="merged_linear", dtypes=DTYPES, checks_own_dtypes=True, opinfos=[])


@triton.jit
def _store(results, inputs, out, block):
    values = results[0]
    if len(inputs) > 0:
        values = values.to(tl.float32) + inputs[0].to(tl.float32)
    store_block(out, block, values)


@op(
    "flag_gems::merged_linear(Tensor x, Tensor[] weights) -> Tensor[]",
    reference=reference.merged_linear,
    **_DECLARATION,
)
def plan_merged(p: PlanBuilder, x: Spec, weights: Sequence[Spec], *, launcher: Launcher = PORTABLE) -> list[Spec]:
    """`linear(x, weight)` for each weight."""
    valid(weights and all(each.ndim == 2 for each in weights), "the weights must be one or more matrices")
    bs = [each.transpose(0, 1) for each in weights]
    outs = [p.empty(result_shape(x, b), x.dtype) for b in bs]
    siblings = tuple(zip(bs[1:], map(matrix, outs[1:])))
    launcher.launch(p, FusedGemm("merged", x, (bs[0],), _store, matrix(outs[0]), siblings=siblings))
    return outs


@op(
    "flag_gems::summed_matmul(Tensor[] lefts, Tensor[] rights, Tensor? addend) -> Tensor",
    reference=reference.summed_matmul,
    **_DECLARATION,
)
def plan_summed(
    p: PlanBuilder, lefts: Sequence[Spec], rights: Sequence[Spec], addend: Spec | None, *, launcher: Launcher = PORTABLE
) -> Spec:
    """The sum of each `left @ right`, rounded once, and then of `addend`."""
    valid(lefts and len(lefts) == len(rights), "expected one or more pairs of matrices")
    (a, b), *terms = zip(lefts, rights)
    out = p.empty(result_shape(a, b), a.dtype)
    kinds = [(result_shape(*each), each[0].dtype) for each in terms] + (
        [(addend.shape, addend.dtype)] if addend else []
    )
    valid(all(each == (out.shape, out.dtype) for each in kinds), "the terms differ in shape or dtype")
    inputs = (matrix(addend),) if addend else ()
    launcher.launch(p, FusedGemm("summed", a, (b,), _store, matrix(out), inputs, tuple(terms)))
    return out


def _fake_merged(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty((x.shape[0], each.shape[0])) for each in weights]


def _fake_summed(lefts: Sequence[Tensor], rights: Sequence[Tensor], addend: Tensor | None) -> Tensor:
    return lefts[0].new_empty((lefts[0].shape[0], rights[0].shape[1]))


merged_linear = forward_only("merged_linear", _fake_merged)
summed_matmul = forward_only("summed_matmul", _fake_summed)
batch_as_reference("summed_matmul", reference.summed_matmul)
