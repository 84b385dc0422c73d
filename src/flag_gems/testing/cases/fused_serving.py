"""The fused ops for serving: each in plain PyTorch, and its cases."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.kv_cache.write import CACHE_DTYPES
from flag_gems.fused.quantization.per_token_group import LARGEST
from flag_gems.testing.calls import AtenCall
from flag_gems.testing.cases.fused_experts import by_expert, choices
from flag_gems.testing.cases.fused_layers import own, packed_gated, widened
from flag_gems.testing.hooks import Cases, cases, comparison, reference
from flag_gems.testing.tensors import Tensors

E4M3 = torch.float8_e4m3fn


def _best(scores: Tensor, k: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


@reference("flag_gems::topk_softmax")
def topk_softmax(logits: Tensor, renormalise: bool, weights: Tensor, ids: Tensor, sources: Tensor) -> None:
    tokens, k = ids.shape
    best = _best(logits, k)
    shares = widened(logits).softmax(1).gather(1, best)
    weights.copy_(shares / shares.sum(1, keepdim=True) if renormalise else shares)
    ids.copy_(best)
    sources.copy_(torch.arange(tokens * k, device=ids.device).view(k, tokens).t())


@cases("topk_softmax")
def softmax_routers(t: Tensors) -> Cases:
    for logits, k, renormalise in ((t(11, 60), 4, True), (t(3, 300).round(), 9, False)):
        outs = [t.of(dtype)(len(logits), k) for dtype in (torch.float32, torch.int64, torch.int32)]
        yield own("topk_softmax", logits, renormalise, *outs)


@reference("flag_gems::grouped_topk")
def grouped_topk(logits: Tensor, bias: Tensor, groups: int, kept: int, k: int, sigmoid: bool, *rest: Any) -> Any:
    renormalise, factor = rest
    values = widened(logits).sigmoid() if sigmoid else widened(logits)
    scores = (values + bias).unflatten(1, (groups, -1))
    merits = scores.gather(2, _best(scores, 2)).sum(2)
    dropped = torch.ones_like(merits, dtype=torch.bool).scatter(1, _best(merits, kept), False)
    ids = _best(scores.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
    weights = values.gather(1, ids)
    return ((weights / weights.sum(1, keepdim=True) if renormalise else weights) * factor).float(), ids.int()


@cases("grouped_topk")
def grouped_routers(t: Tensors) -> Cases:
    yield own("grouped_topk", t(3, 60), t(60) / 4, 5, 2, 6, True, True, 2.5)
    yield own("grouped_topk", t(2, 16), t(16), 1, 1, 3, False, False, 1.0)
    yield own("grouped_topk", t(2, 4), t(4), 4, 2, 2, False, False, 1.0)


@reference("flag_gems::penalise")
def penalise(logits: Tensor, in_prompt: Tensor, in_output: Tensor, penalties: Tensor) -> None:
    x, penalties = widened(logits), penalties[:, None]
    logits.copy_(torch.where(in_prompt | in_output, torch.where(x > 0, x / penalties, x * penalties), x))


@cases("apply_repetition_penalties")
def penalties(t: Tensors) -> Cases:
    masks = t.of(torch.bool)
    yield own("penalise", t(3, 701), masks(3, 701), masks(3, 701), t(3).abs() + 1)


def _narrowed(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    x = (widened(x).float() / scale.float()).clamp(-LARGEST[dtype], LARGEST[dtype])
    return (x.round() if dtype is torch.int8 else x).to(dtype)


@reference("flag_gems::quantise_groups")
def quantise_groups(x: Tensor, size: int, eps: float, dtype: torch.dtype, column_major: bool, powers: bool) -> Any:
    groups = widened(x).float().unflatten(-1, (-1, size))
    scales = groups.abs().amax(-1).clamp(min=eps) / groups.new_full((1,), LARGEST[dtype])
    scales = scales.double().log2().ceil().exp2().float() if powers else scales
    return _narrowed(groups, scales[..., None], dtype).flatten(-2), scales


@reference("flag_gems::quantise_groups_into")
def quantise_groups_into(x: Tensor, size: int, eps: float, powers: bool, result: Tensor, scales: Tensor) -> None:
    for target, source in zip((result, scales), quantise_groups(x, size, eps, result.dtype, False, powers)):
        target.copy_(source)


@cases("per_token_group_quant_fp8")
def quantisations(t: Tensors) -> Cases:
    x = t(19, 256) * 100
    x[0] = 0
    yield own("quantise_groups", x, 128, 1e-10, E4M3, False, False)
    yield own("quantise_groups", t(2, 3, 70)[..., :60], 20, 1e-4, torch.float8_e5m2, True, True)
    yield own("quantise_groups", t(5, 64), 64, 1e-10, torch.int8, False, False)
    yield own(
        "quantise_groups_into", t(5, 64), 32, 1e-10, False, t.of(torch.int8)(5, 64), t.of(torch.float32)(2, 5).t()
    )
    yield own("quantise_groups", t(5, 64), 48, 1e-10, E4M3, False, False)


def _write(source: Tensor, cache: Tensor, slots: Tensor, cache_dtype: str, scale: Any) -> None:
    """`source` is (token, head, size), and `cache` (block, offset, head, ...)."""
    narrow, values = CACHE_DTYPES[cache_dtype], widened(source)[: len(slots)]
    if narrow is not None:
        values, cache = _narrowed(values, scale.reshape(-1, 1), narrow).view(torch.uint8), cache.view(torch.uint8)
    used = slots[slots >= 0]
    cache[used // cache.shape[1], used % cache.shape[1]] = values[slots >= 0].reshape(-1, *cache.shape[2:]).to(cache)


@reference("flag_gems::write_cache")
def write_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *rest: Any) -> None:
    cache_dtype, k_scale, v_scale, flash = rest
    _write(key, keys if flash else keys.movedim(3, 1), slots, cache_dtype, k_scale)
    _write(value, values if flash else values.movedim(3, 1), slots, cache_dtype, v_scale)


@reference("flag_gems::write_latent_cache")
def write_latent_cache(latent: Tensor, rotary: Tensor, cache: Tensor, *rest: Any) -> None:
    _write(torch.cat((latent, rotary), 1)[:, None], cache[:, :, None], *rest)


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
    yield own("write_latent_cache", t(5, 32), t(5, 8), t(2, 4, 40), slots, "auto", None).but(faults=True)


def _restored(values: Tensor, scales: Tensor, block: Any) -> Tensor:
    for dim, span in zip((-2, -1), block):
        if scales.shape[dim] > 1:
            scales = scales.repeat_interleave(span, dim).narrow(dim, 0, values.shape[dim])
    return values.double() * scales.double()


def _agree_in_norm(call: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """Tensor cores add fp8 products in 14 bits, and a value near a tie may be quantised either way."""
    error, size = (ours[0].double() - stock[0].double()).norm(), stock[0].double().norm()
    assert error <= 0.01 * call.tolerance * size, f"the error is {error / size:.2%}"


comparison("flag_gems::scaled_matmul", "flag_gems::served_experts")(_agree_in_norm)


@reference("flag_gems::scaled_matmul")
def scaled_matmul(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Any, block: Any, result: Tensor
) -> None:
    if a.dtype not in LARGEST:
        raise TypeError("the matrices must be quantised")
    product = _restored(a, a_scales, (1, block[1])) @ _restored(b, b_scales, block).t()
    result.copy_(product if bias is None else product + bias)


@cases("w8a8_block_fp8_matmul")
def scaled_products(t: Tensors) -> Cases:
    floats, halves = t.of(torch.float32), t.of(torch.bfloat16)
    yield own("scaled_matmul", t(70, 272), t(200, 272), floats(70, 3), floats(2, 3), None, [128, 128], halves(70, 200))
    yield own("scaled_matmul", t(3, 96), t(40, 96), floats(3, 3), floats(3, 3), None, [16, 32], floats(3, 40))
    yield own("scaled_matmul", t(5, 40), t(24, 40), floats(1, 1), floats(24, 1), halves(24), [1, 0], halves(5, 24))


def _expert_layer(x: Tensor, w: Tensor, ids: Tensor, quantises: bool, block: Any, extras: Any) -> Tensor:
    w_scale, x_scale, bias = extras
    rows = x.double()
    if quantises and x_scale is not None:
        rows = _narrowed(x, x_scale, w.dtype).double() * x_scale
    elif quantises:
        span = block[1] or x.shape[1]
        values, scales = quantise_groups(x, span, 1e-10, w.dtype, False, False)
        rows = _restored(values, scales, (1, span))
    w = w.double() if w_scale is None else _restored(w, w_scale.view(*w_scale.shape, *[1] * (3 - w_scale.ndim)), block)
    return (by_expert(rows, w, ids) + (0 if bias is None else bias[ids.flatten()])).to(x.dtype)


@reference("flag_gems::served_experts")
def served_experts(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str, *rest: Any) -> Any:
    weighs_input, local_ids, quantises, block, *extras = rest
    ids = ids if local_ids is None else local_ids[ids]
    rows = (widened(x)[:, None] * (weights if weighs_input else torch.ones_like(weights))[..., None]).to(x.dtype)
    hidden = packed_gated(_expert_layer(rows.flatten(0, 1), w1, ids, quantises, block, extras[:3]), activation)
    y = _expert_layer(hidden, w2, ids, quantises, block, extras[3:]).view(rows.shape)
    return (widened(y) * ((ids >= 0) * (1 if weighs_input else weights))[..., None]).sum(1).to(x.dtype)


@cases("fused_experts_impl")
def served_mixtures(t: Tensors) -> Cases:
    floats, local_ids = t.of(torch.float32), torch.tensor([2, -1, 0, 1], device=t.device)
    fixed, plain = floats(1).abs() + 1, [None] * 6
    mixtures: Any = (
        (t.dtype, 0, False, None, False, [1, 0], *plain),
        (t.dtype, 5, True, local_ids, False, [1, 0], None, None, t(3, 128), None, None, None),
        (E4M3, 30, False, local_ids, True, [32, 32], floats(3, 4, 2) / 8, None, None, floats(3, 2, 2), None, t(3, 64)),
        (E4M3, 2, False, None, True, [1, 0], floats(3), fixed, None, floats(3), fixed, None),
        (torch.int8, 2, False, None, True, [1, 0], floats(3, 128) / 40, None, None, floats(3, 64), None, None),
        (torch.int8, 2, False, None, False, [1, 0], floats(3, 128) / 40, None, None, floats(3, 64), None, None),
    )
    for dtype, tokens, *options in mixtures:
        w1, w2 = t.of(dtype)(3, 128, 64), t.of(dtype)(3, 64, 64)
        routing = floats(tokens, 2).softmax(1), choices(t, tokens, 2, 3 if options[1] is None else 4)
        call = own("served_experts", t(tokens, 64), w1, w2, *routing, "silu", *options)
        yield call.but(tolerance=2.0, declined=not tokens)  # the first case is also tried in float64
