"""Attention through `F.scaled_dot_product_attention`. Shapes are batch x heads[/key heads] x length x head size."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from flag_gems.benchmark.case import Case, kind
from flag_gems.benchmark.workloads import MIXED_LENGTHS
from flag_gems.harness.tensors import Tensors

FLASH, CUDNN, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION

CAUSAL = [(16, 32, 1024, 64), (4, 32, 4096, 64), (1, 32, 16384, 64)]
CAUSAL += [(16, 16, 1024, 128), (3, 20, 3001, 128), (1, 16, 16384, 128)]
PADDED = [(32, 12, 384, 64), (32, 12, 383, 64), (4, 32, 1024, 128)]
DECODE = [(1, 32, 8, 1024, 64), (1, 32, 8, 8191, 128), (1, 32, 8, 32768, 128)]
DECODE += [(16, 32, 8, 4096, 64), (32, 32, 8, 2049, 128), (8, 32, 32, 2048, 128)]


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any = None, *, causal: bool, dropout: float
) -> torch.Tensor:
    if q.is_meta:  # PyTorch picks no fused backend there, and tools/cross_compile.py plans on meta tensors
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, mask, q.requires_grad, dropout, causal)[0]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _train(grad: torch.Tensor, *operands: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    with torch.enable_grad():
        q, k, v = (each.detach().requires_grad_() for each in operands[:3])
        out = _attend(q, k, v, *operands[3:], **options)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), grad)


def _under(backend: SDPBackend, run: Callable[..., Any]) -> Callable[..., Any]:
    def restricted(*operands: Any) -> Any:
        with sdpa_kernel(backend):
            return run(*operands)

    return restricted


def _case(
    t: Tensors, batch: int, heads: int, length: int, size: int, *, key_heads: int = 0, queries: int = 0,
    causal: bool = False, backward: bool = False, transposed: bool = False, padded: bool = False,
    value_size: int = 0, dropout: float = 0.0,
) -> Case:  # fmt: skip
    queries, key_heads, value_size = queries or length, key_heads or heads, value_size or size

    def operand(count: int, tokens: int, width: int) -> torch.Tensor:
        return t(batch, tokens, count, width).transpose(1, 2) if transposed else t(batch, count, tokens, width)

    def make() -> list[torch.Tensor]:
        made = [operand(heads, queries, value_size)] if backward else []
        made += [operand(heads, queries, size), *(operand(key_heads, length, each) for each in (size, value_size))]
        if padded:
            past_end = torch.arange(length, device=t.device) >= length - t.indices(length // 2, batch, 1, 1, 1)
            made.append(t(batch, 1, queries, length).zero_().masked_fill_(past_end, -torch.inf))
        return made

    flops = (
        2 * batch * heads * queries * length * (size + value_size) * (0.5 if causal else 1) * (3.5 if backward else 1)
    )
    label = f"{batch} x {heads}{f'/{key_heads}' * (key_heads != heads)} x {length} x {size}"
    label += f"/{value_size}" * (value_size != size)
    label += f", {queries} queries" * (1 < queries != length) + ", causal" * causal + ", padding mask" * padded
    return Case(label, make, functools.partial(_train if backward else _attend, causal=causal, dropout=dropout), flops)


def _causal_kinds(name: str, backward: bool) -> None:
    @kind(name, "attention")
    def against_default(t: Tensors) -> Iterator[Case]:
        return (_case(t, *shape, causal=True, backward=backward) for shape in CAUSAL)

    @kind(f"{name}, against FlashAttention-2", "attention")
    def against_flash(t: Tensors) -> Iterator[Case]:
        for shape in (CAUSAL[0], CAUSAL[2], CAUSAL[3], CAUSAL[5]):
            case = _case(t, *shape, causal=True, backward=backward)
            yield replace(case, run=_under(FLASH, case.run))


_causal_kinds("causal attention", False)
_causal_kinds("causal attention with backward", True)


def _decode_cases(t: Tensors) -> Iterator[Case]:
    for batch, heads, key_heads, keys, size in DECODE:
        yield _case(t, batch, heads, keys, size, key_heads=key_heads, queries=1)


@kind("attention for one token, against cuDNN", "attention-decode")
def decode_against_cudnn(t: Tensors) -> Iterator[Case]:
    return (replace(case, stock=_under(CUDNN, case.run)) for case in _decode_cases(t))


@kind("attention for one token, against FlashAttention-2", "attention-decode")
def decode_against_flash(t: Tensors) -> Iterator[Case]:
    return (replace(case, stock=_under(FLASH, case.run)) for case in _decode_cases(t))


@kind("causal attention with backward, other head sizes", "attention-training")
def head_sizes(t: Tensors) -> Iterator[Case]:
    for size, value_size in ((80, 80), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)):
        yield _case(t, 2, 16, 4096, size, value_size=value_size, causal=True, backward=True, transposed=True)


@kind("attention with backward, padding mask", "attention-training")
def padded(t: Tensors) -> Iterator[Case]:
    return (_case(t, *shape, padded=True, backward=True, transposed=True) for shape in PADDED)


@kind("attention, padding mask", "attention-training")
def padded_forward(t: Tensors) -> Iterator[Case]:
    return (_case(t, *shape, padded=True, transposed=True) for shape in PADDED)


@kind("attention with backward, dropout", "attention-training")
def with_dropout(t: Tensors) -> Iterator[Case]:
    yield _case(t, 32, 12, 384, 64, padded=True, backward=True, transposed=True, dropout=0.1)  # BERT
    yield _case(t, 8, 12, 1024, 64, causal=True, backward=True, transposed=True, dropout=0.1)  # GPT-2


def _varlen_case(t: Tensors, lengths: list[int], heads: int, size: int, left: int = -1) -> Case:
    longest, tokens = max(lengths), sum(lengths)

    def make() -> list[torch.Tensor]:
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=t.device)
        return [*(t(tokens, heads, size) for _ in range(4)), starts]

    @torch.enable_grad()
    def train(grad: torch.Tensor, *operands: Any) -> tuple[torch.Tensor, ...]:
        from torch.nn.attention.varlen import varlen_attn  # new in PyTorch 2.10

        (q, k, v), starts = (each.detach().requires_grad_() for each in operands[:3]), operands[3]
        out: Any = varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(left, 0))
        return out.detach(), *torch.autograd.grad(out, (q, k, v), grad)

    pairs = sum(min(i, longest if left < 0 else left) + 1 for each in lengths for i in range(each))
    label = f"{len(lengths)} sequences, {tokens} tokens x {heads} x {size}" + f", window {left + 1}" * (left >= 0)
    return Case(label, make, train, 14 * pairs * heads * size)


@kind("varlen_attn with backward", "attention-training")
def varlen(t: Tensors) -> Iterator[Case]:
    for lengths in ([512] * 16, MIXED_LENGTHS):
        yield from (_varlen_case(t, lengths, 32, size) for size in (64, 128))
    yield _varlen_case(t, MIXED_LENGTHS, 32, 64, left=127)


@kind("attention in models", "other")
def models(t: Tensors) -> Iterator[Case]:
    yield _case(t, 32, 12, 384, 64, transposed=True)  # BERT
    yield _case(t, 32, 12, 384, 64, transposed=True, padded=True)
    yield _case(t, 4, 32, 2048, 64, key_heads=8, causal=True, transposed=True)  # Llama-1B
    yield _case(t, 1, 32, 128, 64, key_heads=8, causal=True, transposed=True)
    yield _case(t, 1, 32, 150, 64, key_heads=8, queries=1)
    yield _case(t, 8, 32, 500, 128, queries=1, padded=True)
    yield _case(t, 2, 24, 4096, 128, transposed=True)  # a diffusion transformer
    yield _case(t, 2, 8, 2048, 256, key_heads=4, causal=True, transposed=True)  # Gemma
    yield _case(t, 1, 32, 600, 128, key_heads=8, causal=True, transposed=True)  # a short prompt


@kind("attention in models, with backward", "other")
def models_with_backward(t: Tensors) -> Iterator[Case]:
    yield _case(t, 4, 32, 2048, 64, key_heads=8, causal=True, transposed=True, backward=True)
    yield _case(t, 32, 12, 384, 64, transposed=True, backward=True)


@kind("attention, memory-efficient backend", "other")
def efficient(t: Tensors) -> Iterator[Case]:
    single = _case(t.of(torch.float32), 8, 12, 1024, 64, causal=True)
    yield replace(single, label=f"{single.label}, fp32")
    for backward in (False, True):
        suffix = ", with backward" * backward
        half = _case(t, 16, 12, 512, 64, padded=True, backward=backward)
        yield replace(half, label=half.label + suffix, run=_under(EFFICIENT, half.run))
