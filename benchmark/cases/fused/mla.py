"""Latent and sparse attention at DeepSeek's sizes, against the same formulas in PyTorch, in the suite `mla`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import flag_gems
from flag_gems.benchmark.case import Case, kind
from flag_gems.benchmark.cases.fused.training import agree
from flag_gems.harness.tensors import Tensors

LATENT, SIZE, PAGE, CHOSEN = 512, 576, 64, 2048
INDEX_HEADS, INDEX_SIZE = 64, 128
_SCALE = 192**-0.5
_FLOPS = 2 * (SIZE + LATENT)  # for one head and key
_agree = functools.partial(agree, 0.02)


def _attend(q: Tensor, keys: Tensor) -> Tensor:
    return (q @ keys.mT * _SCALE).softmax(-1) @ keys[..., :LATENT]


def _shuffled(t: Tensors, rows: int, each: int) -> Tensor:
    return torch.randperm(rows * each, device=t.device).int().view(rows, each)


def decoding_inputs(t: Tensors, batch: int, tokens: int, heads: int) -> tuple[Tensor, ...]:
    table = _shuffled(t, batch, tokens // PAGE)
    return t(batch, 1, heads, SIZE), t(table.numel(), PAGE, 1, SIZE), table, table.new_full((batch,), tokens)


@kind("mla decoding", "mla")
def decoding(t: Tensors) -> Iterator[Case]:
    def run(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        return flag_gems.flash_mla_with_kvcache(q, cache, table, lengths, LATENT, softmax_scale=_SCALE)[0]

    def eager(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        return _attend(q, cache[table].view(len(q), 1, -1, SIZE))

    for heads in (16, 64, 128):
        for batch, tokens in ((1, 131072), (16, 32768), (128, 8192)):
            make = functools.partial(decoding_inputs, t, batch, tokens, heads)
            label, flops = f"{batch} x {tokens} tokens, {heads} heads", batch * tokens * heads * _FLOPS
            yield Case(label, make, run, flops, check=_agree, stock=eager)


def sparse_inputs(t: Tensors, queries: int, tokens: int, heads: int) -> tuple[Tensor, ...]:
    return t(queries, heads, SIZE), t(tokens, 1, SIZE), t.indices(tokens, queries, 1, CHOSEN).int()


@kind("mla sparse", "mla")
def sparse(t: Tensors) -> Iterator[Case]:
    def run(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
        return flag_gems.flash_mla_sparse_fwd(q, kv, indices, _SCALE)[0]

    def eager(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
        return torch.cat([_attend(some, kv[chosen[:, 0], 0]) for some, chosen in zip(q.split(256), indices.split(256))])

    for queries, tokens, heads in ((2048, 8192, 128), (2048, 65536, 64), (64, 524288, 128)):
        make, read = functools.partial(sparse_inputs, t, queries, tokens, heads), min(tokens, queries * CHOSEN)
        traffic = t.dtype.itemsize * (read * SIZE + queries * heads * (SIZE + LATENT)) + 4 * queries * CHOSEN
        label = f"{queries} queries, {CHOSEN} of {tokens} keys, {heads} heads"
        yield Case(label, make, run, queries * CHOSEN * heads * _FLOPS, traffic, _agree, eager)


def indexer_inputs(t: Tensors, batch: int, queries: int, tokens: int) -> tuple[Tensor, ...]:
    weights = t.of(torch.float32)(batch, queries, INDEX_HEADS)
    return t(batch, queries, INDEX_HEADS, INDEX_SIZE), t(batch, tokens, INDEX_SIZE), weights


@kind("mla indexer", "mla")
def indexer(t: Tensors) -> Iterator[Case]:
    def run(*inputs: Any) -> Tensor:
        return flag_gems.indexer_logits(*inputs)

    def eager(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        q, keys = (each.bfloat16() if each.itemsize == 1 else each for each in (q, keys))
        scores = ((some.flatten(1, 2) @ keys.mT).relu_().unflatten(1, some.shape[1:3]) for some in q.split(256, 1))
        return torch.cat([(w[:, :, None] @ s)[:, :, 0] for w, s in zip(weights.to(q.dtype).split(256, 1), scores)], 1)

    for own in (t, t.of(torch.float8_e4m3fn)):
        for batch, queries, tokens in ((1, 2048, 16384), (32, 1, 65536)):
            label = f"{batch} x {queries} queries, {tokens} keys{', fp8' * (own is not t)}"
            flops = 2 * batch * queries * tokens * INDEX_HEADS * INDEX_SIZE
            yield Case(
                label, functools.partial(indexer_inputs, own, batch, queries, tokens), run, flops, None, _agree, eager
            )
