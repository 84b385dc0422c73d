"""Cases for the fused ops for serving."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.moe.gate import Gate
from flag_gems.fused.quantization.formats import platform_fp8
from flag_gems.harness.calls import AtenCall
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.cases.fused.moe import choices
from flag_gems.testing.hooks import Cases, cases, comparison

FNUZ = torch.float8_e4m3fnuz  # NVIDIA's GPUs decline it


@cases("topk_softmax")
def softmax_routers(t: Tensors) -> Cases:
    for logits, k, renormalise in ((t(11, 60), 4, True), (t(3, 300).round(), 9, False)):
        outs = [t.of(dtype)(len(logits), k) for dtype in (torch.float32, torch.int64, torch.int32)]
        yield own("topk_softmax", logits, renormalise, *outs)


@cases("grouped_topk")
def grouped_routers(t: Tensors) -> Cases:
    yield own("grouped_topk", t(3, 60), t(60) / 4, 5, 2, 6, True, True, 2.5)
    yield own("grouped_topk", t(2, 16), t(16), 1, 1, 3, False, False, 1.0)
    yield own("grouped_topk", t(2, 4), t(4), 4, 2, 2, False, False, 1.0)


@cases("apply_repetition_penalties")
def penalties(t: Tensors) -> Cases:
    masks = t.of(torch.bool)
    yield own("penalise", t(3, 701), masks(3, 701), masks(3, 701), t(3).abs() + 1)


@cases("per_token_group_quant_fp8")
def quantisations(t: Tensors) -> Cases:
    x = t(19, 256) * 100
    x[0] = 0
    yield own("quantise_groups", x, 128, 1e-10, platform_fp8(), False, False)
    yield own("quantise_groups", t(2, 3, 70)[..., :60], 20, 1e-4, torch.float8_e5m2, True, True)
    yield own("quantise_groups", x, 128, 1e-10, FNUZ, False, False).but(declined=True)
    yield own("quantise_groups", t(5, 64), 64, 1e-10, torch.int8, False, False)
    yield own(
        "quantise_groups_into", t(5, 64), 32, 1e-10, False, t.of(torch.int8)(5, 64), t.of(torch.float32)(2, 5).t()
    )
    yield own("quantise_groups", t(5, 64), 48, 1e-10, platform_fp8(), False, False)


@cases("reshape_and_cache")
def cache_writes(t: Tensors) -> Cases:
    slots = torch.tensor([7, -1, 0, 11, 5], device=t.device)
    bytes_, scales = t.of(torch.uint8), t.of(torch.float32)(3).abs() / 200
    key, value = t(6, 2, 3, 16).unbind(1)
    for caches, *options in ((t, "auto", None, None), (bytes_, "fp8", scales[:1], scales)):
        yield own("write_cache", key, value, *caches(3, 2, 4, 3, 16).unbind(1), slots, *options, True)
        yield own("write_cache", key, value, caches(3, 3, 2, 4, 8), caches(3, 3, 16, 4), slots, *options, False)
    yield own("write_latent_cache", t(5, 1100), t(5, 8), t(3, 4, 1108), slots, "auto", None)
    yield own("write_latent_cache", t(5, 32), t(5, 8), bytes_(3, 4, 40), slots.int(), "fp8e5m2", scales[0])
    cache = t(3, 4, 40).to(FNUZ)
    yield own("write_latent_cache", t(5, 32), t(5, 8), cache, slots, "fp8", scales[0]).but(declined=True)
    yield own("write_latent_cache", t(5, 32), t(5, 8), t(2, 4, 40), slots, "auto", None).but(faults=True)


def _agree_in_norm(call: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """Tensor cores add fp8 products in 14 bits, and a value near a tie may be quantised either way."""
    error, size = (ours[0].double() - stock[0].double()).norm(), stock[0].double().norm()
    assert error <= 0.01 * call.tolerance * size, f"the error is {error / size:.2%}"


comparison("flag_gems::scaled_matmul", "flag_gems::served_experts")(_agree_in_norm)


@cases("w8a8_block_fp8_matmul")
def scaled_matmuls(t: Tensors) -> Cases:
    floats, halves = t.of(torch.float32), t.of(torch.bfloat16)
    yield own("scaled_matmul", t(70, 272), t(200, 272), floats(70, 3), floats(2, 3), None, [128, 128], halves(70, 200))
    scales = floats(3, 2), floats(2, 2)
    yield own("scaled_matmul", t(3, 256), t(136, 256), *scales, None, [128, 128], halves(3, 136))
    if not t.on_cpu:  # enough tiles for a kernel that fills the GPU
        scales = floats(1100, 3), floats(17, 3)
        yield own("scaled_matmul", t(1100, 272), t(2100, 272), *scales, None, [128, 128], halves(1100, 2100))
    yield own("scaled_matmul", t(3, 96), t(40, 96), floats(3, 3), floats(3, 3), None, [16, 32], floats(3, 40))
    a, b = floats(70, 128).to(FNUZ), floats(40, 128).to(FNUZ)
    yield own("scaled_matmul", a, b, floats(70, 1), floats(1, 1), None, [128, 128], halves(70, 40)).but(declined=True)
    yield own("scaled_matmul", t(5, 40), t(24, 40), floats(1, 1), floats(24, 1), halves(24), [1, 0], halves(5, 24))


@cases("fused_experts_impl")
def served_mixtures(t: Tensors) -> Cases:
    floats, local_ids = t.of(torch.float32), torch.tensor([2, -1, 0, 1], device=t.device)
    fixed, plain = floats(1).abs() + 1, [None] * 6
    mixtures: Any = (
        (t.dtype, 0, False, None, False, [1, 0], *plain),
        (t.dtype, 5, True, local_ids, False, [1, 0], None, None, t(3, 128), None, None, None),
        (
            platform_fp8(),
            30,
            False,
            local_ids,
            True,
            [32, 32],
            floats(3, 4, 2) / 8,
            None,
            None,
            floats(3, 2, 2),
            None,
            t(3, 64),
        ),
        (platform_fp8(), 2, False, None, True, [1, 0], floats(3), fixed, None, floats(3), fixed, None),
        (torch.int8, 2, False, None, True, [1, 0], floats(3, 128) / 40, None, None, floats(3, 64), None, None),
        (torch.int8, 2, False, None, False, [1, 0], floats(3, 128) / 40, None, None, floats(3, 64), None, None),
    )
    for dtype, tokens, *options in mixtures:
        w1, w2 = t.of(dtype)(3, 128, 64), t.of(dtype)(3, 64, 64)
        routing = floats(tokens, 2).softmax(1), choices(t, tokens, 2, 3 if options[1] is None else 4)
        call = own("served_experts", t(tokens, 64), w1, w2, *routing, *options, *Gate())
        yield call.but(tolerance=2.0, declined=not tokens)  # the first case is also tried in float64
