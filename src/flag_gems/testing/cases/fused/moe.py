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


@cases("topk_softplus_sqrt")
def softplus_routers(t: Tensors) -> Cases:
    floats, words = t.of(torch.float32), t.indices(7, 5)
    for logits, k, renormalise, *rest in (
        (t(11, 60) * 8, 4, True, floats(60), None, None),
        (t(3, 300).round(), 9, False, None, None, None),
        (t(5, 20), 3, True, floats(20), words, choices(t, 7, 3, 20).int()),
    ):
        outs = [t.of(dtype)(len(logits), k) for dtype in (torch.float32, torch.int64, torch.int32)]
        yield own("topk_softplus_sqrt", logits, renormalise, 2.5, *rest, *outs)
    yield own("topk_softplus_sqrt", logits, True, 2.5, None, words + 7, rest[2], *outs).but(faults=True)


@cases("weight_only_experts")
def weight_only_mixtures(t: Tensors) -> Cases:
    def levels(*shape: int) -> Tensor:
        return t.indices(256, *shape).to(torch.uint8)

    sharded = torch.tensor([2, -1, 0, 1], device=t.device)
    for tokens, hidden, inner, per_byte, group, has_zeros, local_ids in (
        (0, 32, 32, 2, 0, False, None),
        (40, 96, 32, 2, 32, True, sharded),
        (2, 150, 20, 2, 0, False, None),
        (3, 64, 32, 1, 16, True, None),
        (3, 33, 7, 1, 0, False, None),
    ):
        weights: list[Tensor] = []
        extras: list[Tensor | None] = []
        for n, k in ((2 * inner, hidden), (hidden, inner)):
            groups = k // (group or k)
            weights.append(levels(3, n, k // per_byte))
            zeros, bias = (levels(3, n // per_byte, groups), t(3, n)) if has_zeros else (None, None)
            extras += [t(3, n, groups) / 2 ** (8 // per_byte + 1), zeros, bias]
        routing = t(tokens, 2).softmax(1), choices(t, tokens, 2, 3 if local_ids is None else 4)
        call = own(
            "weight_only_experts", t(tokens, hidden), *weights, *routing, "silu", tokens == 2, local_ids, *extras
        )
        yield call.but(tolerance=4.0, declined=not tokens)  # the first case is also tried in float64
