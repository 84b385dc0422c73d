"""Cases for the mHC ops."""

from __future__ import annotations

import torch

from flag_gems.fused.mhc.reference import sinkhorn
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import Cases, cases


@cases("mhc")
def connections(t: Tensors) -> Cases:
    floats = t.of(torch.float32)
    # The first case is also tried in float64, which only the reference takes.
    yield own("mhc_post", t(0, 2, 8), t(0, 8), t(0, 2), t(0, 2, 2)).but(declined=True)
    for tokens, count, hidden in ((3, 4, 40), (2, 3, 1100), (18, 1, 7), (0, 2, 8)):
        streams, logits = t(tokens, count, hidden), count * (2 + count)
        weight = floats(logits, count * hidden) / (count * hidden) ** 0.5
        yield own("mhc_pre", streams, weight, floats(3), floats(logits), 1e-6, 1e-3, 1e-4, 2.0, 4).but(tolerance=4.0)
        head = (weight[:count], floats(1), floats(count), 1e-6, 1e-3)
        yield own("mhc_head", streams, *head, t(tokens, hidden)).but(tolerance=4.0)
        yield own("mhc_post", streams, t(tokens, hidden), floats(tokens, count), floats(tokens, count, count))


@cases("sinkhorn")
def normalisations(t: Tensors) -> Cases:
    for count, size in ((11, 4), (3, 5), (0, 2)):
        logits = t(count, size, size)
        yield own("sinkhorn", logits, 5).but(tolerance=2.0)
        result = sinkhorn(logits.to(torch.promote_types(t.dtype, torch.float32)), 50)[0]
        yield own("sinkhorn_backward", result, t(count, size, size), 2 * size).but(tolerance=16.0)
