"""Cases for the ops of a mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor

from flag_gems.fused.moe.gate import GPT_OSS, Gate
from flag_gems.fused.moe.reference import experts
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import Cases, cases


def choices(t: Tensors, tokens: int, k: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts, device=t.device).argsort(1)[:, :k].contiguous()


@cases("moe_experts")
def mixtures(t: Tensors) -> Cases:
    # The first case is also tried in float64, which only the reference takes.
    empty = (t(0, 8), t(2, 16, 8), t(2, 8, 8), t(0, 1), t.indices(2, 0, 1))
    yield own("experts", *empty, None, None, False, *Gate()).but(declined=True)
    for tokens, count, hidden, inner, has_biases, transposed, gate in (
        (37, 3, 32, 24, False, False, Gate()),
        (2, 5, 20, 7, False, False, Gate("gelu", "up_first", limit=0.75, limits_activation=True)),
        (0, 3, 32, 24, True, False, Gate()),
        (9, 3, 32, 24, True, True, GPT_OSS._replace(limit=1.5)),
        (19, 3, 32, 24, False, False, Gate("relu", "same")),
    ):
        # With few bits in these, the first matmul is exact, so that every dtype limits the same elements.
        x, w1, b1 = (t(tokens, hidden) * 2).round() / 2, t(count, gate.parts * inner, hidden).round() / 4, None
        w2, b2 = t(count, hidden, inner) / 4, None
        if has_biases:
            b1, b2 = t(count, gate.parts * inner).round() + 1 / 16, t(count, hidden)
        w1, w2 = (w.mT.contiguous() if transposed else w for w in (w1, w2))
        routing = t(tokens, 2).softmax(1), choices(t, tokens, 2, count)
        operands = (x, w1, w2, *routing, b1, b2, transposed, *gate)
        yield own("experts", *operands).but(tolerance=4.0)
        saved = experts(*operands)[1:]
        yield own("experts_backward", t(tokens, hidden), count == 3, True, *saved, *operands).but(tolerance=8.0)


@cases("grouped_linear")
def grouped_layers(t: Tensors) -> Cases:
    # The first case is also tried in float64, which only the reference takes.
    yield own("grouped_linear", t(0, 8), t(1, 8, 8), t.indices(1, 1).int()).but(declined=True)
    operands = t(37, 32), t(3, 24, 32), torch.tensor([5, 5, 37], dtype=torch.int32, device=t.device)
    yield own("grouped_linear", *operands)
    yield own("grouped_linear_backward", t(37, 24), True, *operands)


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


def quantised_layer(t: Tensors, kind: str, n: int, k: int, group: int, has_extras: bool) -> list[Tensor | None]:
    """The weights, scales, zero points and bias of three experts. `kind` is uint4, uint8, int8 or mxfp4."""
    per_byte, groups = 2 if kind.endswith("4") else 1, k // (group or k)
    w = t.indices(256, 3, n, k // per_byte).to(torch.int8 if kind == "int8" else torch.uint8)
    scales = t(3, n, groups) / 2 ** (8 // per_byte + 1)
    if kind == "mxfp4":
        scales = (t.indices(4, 3, n, groups) + 121).to(torch.uint8)
    zeros = t.indices(256, 3, n // per_byte, groups).to(torch.uint8) if has_extras and kind[0] == "u" else None
    return [w, scales, zeros, t(3, n) if has_extras else None]


@cases("weight_only_experts")
def weight_only_mixtures(t: Tensors) -> Cases:
    sharded = torch.tensor([2, -1, 0, 1], device=t.device)
    for tokens, hidden, inner, kind, group, has_extras, local_ids in (
        (0, 32, 32, "uint4", 0, False, None),
        (40, 96, 32, "uint4", 32, True, sharded),
        (2, 150, 20, "uint4", 0, False, None),
        (3, 64, 32, "uint8", 16, True, None),
        (3, 33, 7, "uint8", 0, False, None),
        (3, 48, 16, "int8", 0, False, None),
        (3, 160, 32, "mxfp4", 32, True, None),
    ):
        w1, *first = quantised_layer(t, kind, 2 * inner, hidden, group, has_extras)
        w2, *second = quantised_layer(t, kind, hidden, inner, group, has_extras)
        routing = t(tokens, 2).softmax(1), choices(t, tokens, 2, 3 if local_ids is None else 4)
        options = (tokens == 2, local_ids, *first, *second, *(GPT_OSS if kind == "mxfp4" else Gate()))
        call = own("weight_only_experts", t(tokens, hidden), w1, w2, *routing, *options)
        yield call.but(tolerance=4.0, declined=not tokens)  # the first case is also tried in float64
