"""Cases for the fused matmul, and for the ops on rows: scaled softmax, the Hadamard transform, packing and top-k."""

from __future__ import annotations

import torch

from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import Cases, cases


@cases("matmul_bias_activation")
def matmuls(t: Tensors) -> Cases:
    yield own("matmul_bias_relu", t(70, 40), t(40, 72), t(72))
    yield own("matmul_bias_relu", t(1, 33), t(20, 33).t(), t(1, 20))
    yield own("matmul_bias_relu", t(5, 0), t(0, 3), t(5, 1))
    yield own("matmul_bias_relu", t(5, 4), t(5, 3), t(3))


@cases("gated_linear")
def gated_matmuls(t: Tensors) -> Cases:
    for m, n, k, activation in ((130, 264, 136, "silu"), (5, 19, 11, "gelu_tanh"), (0, 8, 8, "silu")):
        yield own("gated_linear", t(m, k), t(n, k) / 4, t(n, k) / 4, activation).but(tolerance=4.0)
        yield own("gated_linear_backward", t(m, k), t(k, n) / 4, t(m, n), t(m, n), activation).but(tolerance=4.0)
    yield own("gated_linear", t(5, 8), t(8, 8), t(16, 8), "silu")


@cases("merged_linear")
def merged_matmuls(t: Tensors) -> Cases:
    for m, k, widths in ((130, 136, (264, 40, 72)), (5, 11, (19, 3)), (0, 8, (8,))):
        weights = [t(n, k) / 4 for n in widths]
        yield own("merged_linear", t(m, k), weights).but(tolerance=4.0)
        yield own("summed_matmul", [t(m, n) for n in widths], weights, t(m, k) if m < 9 else None).but(tolerance=4.0)
    yield own("merged_linear", t(5, 8), [t(8, 8), t(8, 16)])


@cases("scaled_softmax")
def softmaxes(t: Tensors) -> Cases:
    masked = t(2, 17000)
    masked[:, :5000] = -torch.inf
    for x, scale in ((t(2, 3, 5, 77), 0.1), (t(3, 1024), -2.0), (masked, 0.5), (t(0, 4), 1.0)):
        yield own("scaled_softmax", x, scale).but(tolerance=2.0)
        yield own("scaled_softmax_backward", t(*x.shape), x.softmax(-1), scale)


@cases("hadamard_transform")
def transforms(t: Tensors) -> Cases:
    for shape in ((3, 7, 64), (2, 4096), (5, 100), (3, 1), (0, 8)):
        yield own("hadamard", t(*shape), 0.125)
    yield own("hadamard", t(1, 40000), 0.01).but(declined=True)


@cases("pack_seq")
def packings(t: Tensors) -> Cases:
    pad = -torch.inf if t.dtype.is_floating_point else 1
    for sizes, width in (([3, 0, 5], 24), ([19, 2], 1100), ([], 4)):
        lengths, longest = torch.tensor(sizes, dtype=torch.int32, device=t.device), max(sizes, default=0)
        yield own("pad_sequences", t(sum(sizes), width), lengths, longest, pad)
        yield own("unpad_sequences", t(len(sizes), longest + 1, width), lengths.long(), sum(sizes))


@cases("top_k_per_row")
def selections(t: Tensors) -> Cases:
    def ints(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=t.device)

    logits, indices = t(4, 50), t.of(torch.int32)
    logits[1, 10:14] = -torch.inf
    yield own("top_k_per_row", logits, ints(0, 9, 30, 7), ints(50, 15, 30, 99), 1, indices(4, 8))
    yield own("top_k_per_row", logits, None, ints(40, 2), 2, indices(4, 60))
    yield own("top_k_per_row", t(2, 5001), ints(3, 4990), ints(4500, 5001), 1, indices(2, 16))
