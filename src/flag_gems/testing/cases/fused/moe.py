"""Cases for the ops of a mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor

from flag_gems.fused.moe.reference import experts
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import Cases, cases


def choices(t: Tensors, tokens: int, k: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts, device=t.device).argsort(1)[:, :k].contiguous()


@cases("moe_experts")
def mixtures(t: Tensors) -> Cases:
    # The first case is also tried in float64, which only the reference takes.
    yield own("experts", t(0, 8), t(2, 16, 8), t(2, 8, 8), t(0, 1), t.indices(2, 0, 1), "silu").but(declined=True)
    for tokens, k, count, hidden, inner in ((37, 2, 3, 32, 24), (2, 2, 5, 20, 7), (0, 2, 3, 32, 24)):
        w1, w2 = t(count, 2 * inner, hidden) / 4, t(count, hidden, inner) / 4
        operands = (t(tokens, hidden), w1, w2, t(tokens, k).softmax(1))
        ids = choices(t, tokens, k, count)
        yield own("experts", *operands, ids, "silu").but(tolerance=4.0)
        saved = experts(*operands, ids, "silu")[1:]
        yield own("experts_backward", t(tokens, hidden), *saved, *operands, "silu", count == 3).but(tolerance=8.0)


@cases("moe_sum")
def sums(t: Tensors) -> Cases:
    yield own("moe_sum", t(3, 4, 1100), t(3, 1100))
    yield own("moe_sum", t(4, 3, 10).transpose(0, 1), t(3, 10))


@cases("moe_align_block_size")
def alignments(t: Tensors) -> Cases:
    ints = t.of(torch.int32)
    for tokens, k, count, block, labels in ((9, 2, 6, 4, None), (2100, 2, 3, 16, ints(3)), (0, 2, 3, 4, None)):
        ids, most = choices(t, tokens, k, count + 1).to(t.dtype) - 1, tokens * k + count * (block - 1)
        yield own("moe_align", ids, count, block, labels, ints(most), ints(-(most // -block)), ints(1))
