"""The fused ops for serving, against eager formulas, in the suite `fused`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flag_gems
from flag_gems.benchmark.case import Case, kind
from flag_gems.fused.moe.reference import dequantise_weights
from flag_gems.harness.tensors import Tensors

E4M3 = torch.float8_e4m3fn


def near(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= 0.02 * theirs.float().norm())


def _eager_quantise(x: Tensor) -> Tensor:
    groups = x.float().unflatten(1, (-1, 128))
    return (groups / (groups.abs().amax(2, keepdim=True) / 448)).to(E4M3).flatten(1)


@kind("fused per_token_group_quant_fp8", "fused")
def quantisation(t: Tensors) -> Iterator[Case]:
    def run(x: Tensor) -> Tensor:
        return flag_gems.per_token_group_quant_fp8(x, 128)[0]

    yield Case("8192 x 7168", lambda: (t(8192, 7168),), run, check=near, stock=_eager_quantise)


@kind("fused w8a8_block_fp8_matmul", "fused")
def block_scaled_product(t: Tensors) -> Iterator[Case]:
    """Stock is the bfloat16 product of the matrices before they were quantised."""
    for m, n, k in ((4096, 7168, 4096), (16, 7168, 4096)):

        def make(m: int = m, n: int = n, k: int = k) -> Any:
            a, b = t.of(E4M3)(m, k), t.of(E4M3)(n, k)
            scales = [torch.ones(rows, k // 128, device=t.device) for rows in (m, n // 128)]
            return [a, b, *scales], a.to(t.dtype), b.to(t.dtype)

        def run(quantised: Any, a: Tensor, b: Tensor) -> Tensor:
            return flag_gems.w8a8_block_fp8_matmul(*quantised, [128, 128])

        traffic = (m + n) * k + 2 * m * n
        yield Case(f"{m} x {n} x {k}", make, run, m * n * k, traffic, near, lambda quantised, a, b: a @ b.T)


@kind("fused reshape_and_cache_flash", "fused")
def cache_write(t: Tensors) -> Iterator[Case]:
    def make() -> Any:
        return t(2, 16384, 8, 128), t(2, 4096, 16, 8, 128), torch.randperm(65536, device=t.device)[:16384]

    def run(new: Tensor, caches: Tensor, slots: Tensor) -> Tensor:
        flag_gems.reshape_and_cache_flash(*new, *caches, slots, "auto", None, None)
        return caches

    def eager(new: Tensor, caches: Tensor, slots: Tensor) -> Tensor:
        caches.flatten(1, 2)[:, slots] = new
        return caches

    yield Case("16384 x 8 x 128", make, run, bytes=8 * 16384 * 8 * 128, stock=eager)


@kind("fused topk_softmax", "fused")
def router(t: Tensors) -> Iterator[Case]:
    def run(logits: Tensor) -> Tensor:
        outs = [logits.new_empty((len(logits), 8), dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)]
        flag_gems.topk_softmax(*outs, logits)
        return outs[0]

    yield Case("8192 x 128", lambda: (t(8192, 128),), run, stock=lambda x: x.float().softmax(1).topk(8).values)


@kind("fused topk_softplus_sqrt", "fused")
def softplus_router(t: Tensors) -> Iterator[Case]:
    def run(logits: Tensor) -> Tensor:
        outs = [logits.new_empty((len(logits), 6), dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)]
        flag_gems.topk_softplus_sqrt(*outs, logits, True, 1.0)
        return outs[0]

    def eager(logits: Tensor) -> Tensor:
        weights = torch.nn.functional.softplus(logits.float()).sqrt().topk(6).values
        return weights / weights.sum(1, keepdim=True)

    yield Case("8192 x 256", lambda: (t(8192, 256),), run, stock=eager)


@kind("fused weight-only experts", "fused")
def weight_only_experts(t: Tensors) -> Iterator[Case]:
    """Stock is `moe_experts` on the dequantised weights: 32 experts of 2048 x 1024, 4 a token, in groups of 128."""

    def make(tokens: int, bits: int) -> Any:
        packed, dense, scales = [], [], []
        for shape in ((32, 2048, 2048), (32, 2048, 1024)):
            levels = torch.randint(2**bits, shape, dtype=torch.uint8, device=t.device)
            scales.append(t(*shape[:2], shape[2] // 128) / 2 ** (bits + 4))
            dense.append((levels.to(t.dtype) - 2 ** (bits - 1)) * scales[-1].repeat_interleave(128, 2))
            packed.append(levels if bits == 8 else levels[..., 0::2] | levels[..., 1::2] << 4)
        return t(tokens, 2048), t(tokens, 32).softmax(1).topk(4), packed, scales, dense

    def run(bits: int, x: Tensor, routing: Any, packed: Any, scales: Any, dense: Any) -> Tensor:
        options = dict(use_int4_w4a16=bits == 4, use_int8_w8a16=bits == 8, w1_scale=scales[0], w2_scale=scales[1])
        return flag_gems.fused_experts_impl(x, *packed, *routing, **options)

    def dequantised(x: Tensor, routing: Any, packed: Any, scales: Any, dense: Any) -> Tensor:
        return flag_gems.moe_experts(x, *dense, *routing)

    for tokens, bits in ((64, 4), (64, 8), (256, 4), (512, 4), (2048, 4), (2048, 8)):
        inputs, traffic = partial(make, tokens, bits), 32 * 2048 * 3072 * bits // 8
        flops = 2 * tokens * 4 * 2048 * 3072
        yield Case(f"{tokens} tokens, int{bits}", inputs, partial(run, bits), flops, traffic, near, dequantised)


@kind("fused MXFP4 experts", "fused")
def mxfp4_experts(t: Tensors) -> Iterator[Case]:
    """Stock is `moe_experts` on the dequantised weights: a layer of gpt-oss-20b."""

    def make(tokens: int) -> Any:
        packed, dense = [], []
        for n in (5760, 2880):
            packed.append(torch.randint(256, (32, n, 1440), dtype=torch.uint8, device=t.device))
            packed.append(torch.randint(118, 122, (32, n, 90), dtype=torch.uint8, device=t.device))
            experts = [dequantise_weights(w, scales, None, 2880).to(t.dtype) for w, scales in zip(*packed[-2:])]
            dense.append(torch.stack(experts))
        biases = dict(w1_bias=t(32, 5760), w2_bias=t(32, 2880))
        return t(tokens, 2880), t(tokens, 32).softmax(1).topk(4), packed, dense, biases

    def run(x: Tensor, routing: Any, packed: Any, dense: Any, biases: Any) -> Tensor:
        return flag_gems.mxfp4_experts(x, *packed, *routing, **biases)

    def dequantised(x: Tensor, routing: Any, packed: Any, dense: Any, biases: Any) -> Tensor:
        return flag_gems.moe_experts(x, *dense, *routing, **biases, interleaved=True, limit=7, alpha=1.702, offset=1)

    for tokens in (1, 64, 2048):
        flops, traffic = 2 * tokens * 4 * 2880 * 8640, min(4 * tokens, 32) * 8640 * (1440 + 90)
        yield Case(f"{tokens} tokens", partial(make, tokens), run, flops, traffic, near, dequantised)
