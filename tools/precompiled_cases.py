"""The calls of tools/precompiled.py: one for each path through Hopper's matmul, decoding and attention kernels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused import decoding

Made = tuple[AtenCall, Callable[[], list[torch.Tensor]]]  # the call, and what computes its results in float64

FLASH = "_scaled_dot_product_flash_attention"
CUDNN = "_scaled_dot_product_cudnn_attention"
SEED = 0  # of the generator before each call


class Case(NamedTuple):
    label: str
    make: Callable[[str], Made]  # given the device


def _random(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=device).to(dtype)


def matmul(device: str, m: int, n: int, k: int, layout: str = "nt", bias: bool = False) -> Made:
    """`layout` says which operands are transposed, as BLAS does."""
    a = _random(device, k, m).t() if layout[0] == "t" else _random(device, m, k)
    b = _random(device, n, k).t() if layout[1] == "t" else _random(device, k, n)
    if bias:
        row = _random(device, n) * k**0.5
        return call("addmm", row, a, b), lambda: [a.double() @ b.double() + row]
    return call("mm", a, b), lambda: [a.double() @ b.double()]


def fp8_matmul(device: str, m: int, n: int, k: int, by_row: bool, fast: bool) -> Made:
    a, b = _random(device, m, k, dtype=torch.float8_e4m3fn), _random(device, n, k, dtype=torch.float8_e4m3fn).t()
    a_scale, b_scale = (torch.rand(shape if by_row else (), device=device) + 0.5 for shape in ((m, 1), (1, n)))
    made = call("_scaled_mm", a, b, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast)
    return made, lambda: [a.double() @ b.double() * a_scale * b_scale]


def grouped_matmul(device: str, weight_gradient: bool) -> Made:
    ends = [200, 208, 1000, 1504, 2312, 4096]
    spans = [slice(start, end) for start, end in zip([0, *ends], ends)]
    x, offsets = _random(device, ends[-1], 1024), torch.tensor(ends, dtype=torch.int32, device=device)
    if weight_gradient:
        grad = _random(device, ends[-1], 768)
        made = call("_grouped_mm", grad.t(), x, offsets)
        return made, lambda: [torch.stack([grad[span].t().double() @ x[span].double() for span in spans])]
    weights = _random(device, len(ends), 1536, 1024).transpose(1, 2)
    made = call("_grouped_mm", x, weights, offsets)
    return made, lambda: [torch.cat([x[span].double() @ each.double() for span, each in zip(spans, weights)])]


def quantised_matmul(device: str, m: int, bits: int) -> Made:
    t = Tensors(device, torch.bfloat16)
    x = t(m, 4096)
    if bits == 8:
        values, scales = decoding.int8_weight(t, 9000, 4096)
        return call("_weight_int8pack_mm", x, values, scales), lambda: [x.double() @ values.double().t() * scales]
    words, scales = decoding.int4_weight(t, 4096, 4096, 4, 128)
    return call("_weight_int4pack_mm", x, words, 128, scales), lambda: [
        decoding.int4_matmul(x.double(), words, 128, scales)
    ]


def decoding_mlp(device: str) -> Made:
    """The norm, the gate and up projections and the activation of one token, in one launch."""
    t = Tensors(device, torch.bfloat16)
    x, norm, parts = t(1, 2048), t(2048), [decoding.int8_weight(t, 8192, 2048) for _ in range(2)]
    values, scales = map(list, zip(*parts))

    def exact() -> list[torch.Tensor]:
        normed = torch.rms_norm(x.double(), (2048,), norm.double(), 1e-6)
        gate, up = (normed @ weight.double().t() * scale for weight, scale in parts)
        return [torch.nn.functional.silu(gate) * up]

    return call("flag_gems::decode_linear", x, values, scales, [], norm, 1e-6, 0.0, "silu", None), exact


def attention(device: str, head: int, length: int, causal: bool, backward: bool) -> Made:
    """With GQA, and with more tiles than SMs, so that each persistent program takes several."""
    batch = 2 if length < 4096 else 1
    q, k, v, grad = (_random(device, batch, heads, length, head) for heads in (16, 8, 8, 16))
    leaves = wide_q, wide_k, wide_v = [each.double().requires_grad_(backward) for each in (q, k, v)]
    scores = wide_q @ wide_k.repeat_interleave(2, 1).mT * head**-0.5
    if causal:
        scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool, device=device).triu(1), -torch.inf)
    out, lse = scores.softmax(-1) @ wide_v.repeat_interleave(2, 1), scores.logsumexp(-1)
    if not backward:
        return call(FLASH, q, k, v, 0.0, causal), lambda: [out, lse]
    saved = out.detach().to(q.dtype), lse.detach().float()
    seed = torch.empty(2, dtype=torch.uint64, device=device)
    made = call(f"{FLASH}_backward", grad, q, k, v, *saved, None, None, length, length, 0.0, causal, seed, seed[0])
    return made, lambda: list(torch.autograd.grad(out, leaves, grad.double()))


def _cudnns_mask(q: torch.Tensor, probability: float) -> torch.Tensor:
    """With equal scores, and columns of the identity as values, the output shows which weights were kept."""
    zeros, shown = torch.zeros_like(q), []
    for values in torch.eye(q.shape[2], device=q.device, dtype=q.dtype).split(q.shape[3], 1):
        torch.manual_seed(SEED)
        shown.append(call(CUDNN, zeros, zeros, zeros + values, None, False, probability)()[0] != 0)
    return torch.cat(shown, 3)


def masked_attention_with_dropout(device: str, backward: bool) -> Made:
    q, k, v, grad = _random(device, 4, 4, 12, 640, 64)
    hidden = torch.arange(640, device=device) >= torch.tensor([640, 100, 256, 500], device=device).view(4, 1, 1, 1)
    mask = q.new_zeros(4, 1, 640, 640).masked_fill(hidden, -torch.inf)
    leaves = wide_q, wide_k, wide_v = [each.double().requires_grad_(backward) for each in (q, k, v)]
    scores = wide_q @ wide_k.mT / 8 + mask
    out, lse = scores.softmax(-1) * _cudnns_mask(q, 0.1) / 0.9 @ wide_v, scores.logsumexp(-1, keepdim=True)
    if not backward:
        return call(CUDNN, q, k, v, mask, True, 0.1), lambda: [out, lse]
    saved = out.detach().to(q.dtype), lse.detach().float(), *(torch.tensor(each, device=device) for each in (SEED, 0))
    made = call(f"{CUDNN}_backward", grad, q, k, v, *saved, mask, None, None, 640, 640, 0.1, False)
    return made, lambda: list(torch.autograd.grad(out, leaves, grad.double()))


def packed_attention(device: str, head: int, backward: bool) -> Made:
    ends = [0, 700, 701, 830, 2048]
    q, k, v, grad = _random(device, 4, ends[-1], 16, head)
    keep = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in itertools.pairwise(ends))).tril().to(device)
    leaves = [each.double().requires_grad_(backward) for each in (q, k, v)]
    wide_q, wide_k, wide_v = (each.transpose(0, 1) for each in leaves)
    scores = wide_q @ wide_k.mT * head**-0.5 + keep.log()
    out, lse = (scores.softmax(-1) @ wide_v).transpose(0, 1), scores.logsumexp(-1)
    starts, seed = (
        torch.tensor(ends, dtype=torch.int32, device=device),
        torch.empty(2, dtype=torch.uint64, device=device),
    )
    lengths = starts, starts, 1218, 1218, 0.0, True
    if not backward:
        return call("_flash_attention_forward", q, k, v, *lengths, False), lambda: [out, lse]
    saved = out.detach().to(q.dtype).contiguous(), lse.detach().float()
    made = call("_flash_attention_backward", grad, q, k, v, *saved, *lengths, seed, seed[0])
    return made, lambda: list(torch.autograd.grad(out, leaves, grad.double()))


def _case(make: Callable[..., Made], **settings: Any) -> Case:
    label = f"{make.__name__}({', '.join(f'{name}={value}' for name, value in settings.items())})"
    return Case(label, functools.partial(make, **settings))


CASES = [
    _case(matmul, m=4096, n=4096, k=4096),
    _case(matmul, m=4096, n=4096, k=512, layout="nn", bias=True),
    _case(matmul, m=2304, n=2048, k=16384, layout="tn"),  # a last wave that stream-K spreads
    _case(matmul, m=1000, n=3000, k=1032),
    _case(matmul, m=1024, n=1024, k=1024),
    _case(matmul, m=32, n=4096, k=4096),
    _case(fp8_matmul, m=4096, n=4096, k=2048, by_row=True, fast=False),
    _case(fp8_matmul, m=4096, n=4096, k=2048, by_row=False, fast=True),
    _case(grouped_matmul, weight_gradient=False),
    _case(grouped_matmul, weight_gradient=True),
    *(_case(quantised_matmul, m=m, bits=bits) for m, bits in ((1, 4), (8, 4), (8, 8))),
    _case(decoding_mlp),
    *(_case(masked_attention_with_dropout, backward=backward) for backward in (False, True)),
    *(_case(packed_attention, head=80, backward=backward) for backward in (False, True)),
    _case(attention, head=64, length=4096, causal=True, backward=False),
    *(
        _case(attention, head=head, length=length, causal=causal, backward=backward)
        for head in (64, 128)
        for length, causal in ((2048, True), (1100, False))
        for backward in (False, True)
    ),
]
