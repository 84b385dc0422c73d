"""The calls of tools/precompiled.py: one for each path through Hopper's matmul and attention kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flag_gems.harness.calls import AtenCall, call

Made = tuple[AtenCall, Callable[[], list[torch.Tensor]]]  # the call, and what computes its results in float64

FLASH = "_scaled_dot_product_flash_attention"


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
    _case(attention, head=64, length=4096, causal=True, backward=False),
    *(
        _case(attention, head=head, length=length, causal=causal, backward=backward)
        for head in (64, 128)
        for length, causal in ((2048, True), (1100, False))
        for backward in (False, True)
    ),
]
