"""Cases for LoRA's thin matmuls and its dropout."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.cases.sampling import same_numbers
from flag_gems.testing.hooks import Cases, cases, comparison


@cases("lora")
def groups(t: Tensors) -> Cases:
    floats = t.of(torch.float32)
    # With half inputs, float32 operands keep 16 of their 24 bits.
    options: dict[str, Any] = dict(tolerance=2.0 if t.dtype is torch.float32 else 256.0)
    for tokens, widths, rank, weights, is_shared in (
        (70, (136, 136, 136), 8, floats, True),
        (5, (1100, 40), 16, t, False),
        (530, (27,), 3, floats, True),
        (9, (24, 8, 8, 1), 72, floats, False),
        (0, (16,), 4, floats, False),
    ):
        count, transposed, rounds = len(widths), not is_shared, weights.dtype is torch.bfloat16
        xs = [t(tokens, width + 8)[:, :width] for width in (widths[:1] if is_shared else widths)]
        factors = [weights(width, rank) if transposed else weights(rank, width) for width in widths]
        hidden = weights(count, tokens, rank).float()
        masks = floats(count, tokens, widths[0]) > -1 if is_shared and count > 1 else None
        yield own("lora_shrink", xs, factors, masks, 0.5, transposed, rounds).but(**options)
        yield own("lora_expand", xs, hidden, factors, masks, transposed, rounds).but(tolerance=2.0)
        if is_shared:
            like = xs[0].contiguous(), masks is None
            yield own("lora_expanded", *like, hidden, factors, masks, False, rounds).but(**options)
        yield own("lora_weight_gradients", xs, hidden, factors, masks, transposed, rounds).but(**options)
    yield own("lora_shrink", [t(4, 8)], [t(2, 9)], None, 1.0, False, False)


@cases("lora")
def with_the_base(t: Tensors) -> Cases:
    """Forward with a bias, and backward for a group. No size is a multiple of a tile's or of a step of K."""
    if t.dtype is torch.bfloat16:
        floats, tokens, width, depths = t.of(torch.float32), 150, 264, (136, 72, 8)
        forward = [t(tokens, 136)], [t(width, 136)], t(width), floats(1, tokens, 20), [floats(width, 20)]
        yield own("lora_matmul", t(tokens, width), *forward, True, False).but(tolerance=2.0)
        bases = [t(tokens, each) for each in depths], [t(each, width) for each in depths], None
        adapters = t(2, tokens, 3).float(), [t(3, width), t(3, width)]
        yield own("lora_matmul", t(tokens, width), *bases, *adapters, False, True).but(tolerance=2.0)
        odd = [t(9, 21)], [t(13, 21)], None, floats(1, 9, 4), [floats(13, 4)]  # TMA cannot read these
        yield own("lora_matmul", t(9, 13), *odd, True, False).but(tolerance=2.0)


comparison("flag_gems::lora_dropout_masks")(same_numbers)


@cases("lora")
def masks(t: Tensors) -> Cases:
    """On a GPU, long enough to take stock's threads more than one round."""
    for shape, count in (((70, 48) if t.on_cpu else (2500, 1024), 3), ((33, 47), 2), ((3, 502), 2), ((0, 8), 1)):
        yield own("lora_dropout_masks", t(*shape), count, 0.3, t.dtype)
    yield own("lora_dropout_masks", t(4, 8), 1, 1.5, t.dtype)
