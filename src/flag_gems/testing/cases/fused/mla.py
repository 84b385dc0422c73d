"""Cases for latent and sparse attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.accuracy import compare
from flag_gems.fused.mla.attention import TOO_WIDE
from flag_gems.fused.mla.indexer import TOO_LARGE
from flag_gems.harness.calls import AtenCall
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.matmul.weight_only import STRIDED
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, comparison

EXPECTED_DECLINES["latent_attention"] = {STRIDED, TOO_WIDE, "dtype float64"}
EXPECTED_DECLINES["indexer_logits"] = {STRIDED, TOO_LARGE, "dtype float64"}
EXPECTED_DECLINES["list_visible"] = {"no keys"}
EXPECTED_DECLINES["gather_latents"] = {STRIDED, "dtype float64"}
EXPECTED_DECLINES["gather_sequences"] = {STRIDED}


def _integers(t: Tensors, *values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=t.device)


def _attention(t: Tensors, q: tuple[int, ...], cache: tuple[int, int], sizes: list[int], **given: Any) -> AtenCall:
    defaults = dict(block_table=None, lengths=None, indices=None, mask=None, sinks=None, scale=sum(sizes) ** -0.5)
    parts = (*t(*q, sum(sizes)).split(sizes, -1), *t(*cache, sum(sizes)).split(sizes, -1))
    return own("latent_attention", *parts, *{**defaults, "causal": False, **given}.values())


@cases("latent_attention")
def attentions(t: Tensors) -> Cases:
    paged = dict(block_table=t.indices(9, 3, 12).int(), lengths=_integers(t, 90, 0, 2), causal=True)
    yield _attention(t, (3, 3, 7), (9, 8), [24, 8], **paged)
    yield _attention(t, (2, 1, 3), (2, 70), [16, 0], mask=t.of(torch.bool)(2, 1, 70), sinks=t(3))
    chosen = dict(indices=t.indices(24, 2, 7, 18) - 2, mask=t.of(torch.bool)(2, 7, 20), lengths=t.indices(22, 2, 7))
    yield _attention(t, (2, 7, 2), (2, 20), [16, 4], **chosen)
    yield _attention(t, (1, 1, 33), (2, 16), [512, 64], block_table=_integers(t, 1, 0)[None], lengths=_integers(t, 19))
    if not t.on_cpu:
        paged = dict(block_table=t.indices(99, 3, 40).int(), lengths=_integers(t, 2500, 65, 1), causal=True)
        yield _attention(t, (3, 2, 80), (99, 64), [512, 64], **paged)
        yield _attention(t, (2, 150, 64), (2, 500), [256, 32], indices=t.indices(510, 2, 150, 200) - 5, sinks=t(64))


@comparison("flag_gems::latent_attention")
def _compare_attention(called: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """The weights are rounded to the operands' dtype, as in every fused attention kernel."""
    for a, b, c in zip(ours, stock, exact):
        floor = c.nan_to_num(0, 0, 0).abs().max().item() * torch.finfo(a.dtype).eps * (0.25 if a.itemsize == 2 else 16)
        compare.assert_accurate(a, b, c, floor, tolerance=2)


@cases("indexer_logits")
def indexers(t: Tensors) -> Cases:
    wide = t.of(torch.float32)
    ranges = t.indices(90, 2, 9), t.indices(110, 2, 9).int() + 70
    yield own("indexer_logits", t(2, 9, 3, 24), t(2, 170, 24), wide(2, 9, 3), None, None, *ranges, 170)
    paged = wide(7, 8).abs(), t.indices(7, 3, 20).int(), None, _integers(t, 150, 0, 9)[:, None]
    yield own("indexer_logits", t(3, 1, 64, 128), t(7, 8, 132)[..., :128], wide(3, 1, 64), *paged, 200)
    if not t.on_cpu:
        yield own("indexer_logits", t(1, 301, 64, 128), t(1, 9001, 128), wide(1, 301, 64), None, None, None, None, 9001)


@comparison("flag_gems::indexer_logits")
def _compare_logits(called: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """Tensor cores keep fewer bits of a sum than float32 has: 14 for fp8 on Hopper."""
    precision = 2**-10 if called.arguments[0].itemsize == 1 else 2**-19
    compare.assert_accurate(ours[0], stock[0], exact[0], exact[0].nan_to_num(0, 0, 0).abs().max().item() * precision)


@cases("gather_latents")
def chosen_latents(t: Tensors) -> Cases:
    for scales, lengths in (
        (t.of(torch.float32)(3, 5, 2), None),
        (t.indices(5, 3, 5, 3).byte() + 124, _integers(t, 4, 99)),
    ):
        values, ropes = t.of(torch.float8_e4m3fn)(3, 5, 16 * scales.shape[2]), t.of(torch.bfloat16)(3, 5, 8)
        out, places = t(2, 11, values.shape[2] + 8), t.indices(9, 2, 11).int()
        yield own("gather_latents", out, places, values, scales, ropes, t.indices(19, 2, 11) - 2, lengths, 7)


@cases("list_visible")
def masks(t: Tensors) -> Cases:
    yield own("list_visible", t(2, 3, 70))
    yield own("list_visible", t(2, 18000)[:, ::2])


@cases("gather_sequences")
def whole_sequences(t: Tensors) -> Cases:
    yield own("gather_sequences", t(90, 12), t(9, 8, 12), t.indices(9, 3, 10).int(), _integers(t, 0, 70, 70, 85))
