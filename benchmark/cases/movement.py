"""Joins, rearrangements and factories."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors


def _swap_halves(x: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    return torch.cat((x[..., half:], x[..., :half]), -1)


def _rotary(t: Tensors, batch: int, tokens: int, heads: int, size: int) -> Case:
    label = f"{batch} x {heads} x {tokens} x {size}"
    return Case(label, lambda: (t(batch, tokens, heads, size).transpose(1, 2),), _swap_halves)


@kind("cat of slices, last dim", "memory")
def cat_of_slices(t: Tensors) -> Iterator[Case]:
    yield from (_rotary(t, 6, 2048, 32, 128), _rotary(t, 13, 2047, 32, 64))
    yield Case("12801 x 4099", lambda: (t(12801, 4099),), _swap_halves)


@kind("cat of slices, last dim", "mid")
def cat_of_slices_mid(t: Tensors) -> Iterator[Case]:
    yield _rotary(t, 1, 1001, 32, 64)


@kind("cat", "other")
def cat(t: Tensors) -> Iterator[Case]:
    for b, n in ((1, 159), (16, 2047)):
        yield Case(
            f"KV cache, {b} x 8 x {n} x 128",
            lambda b=b, n=n: (t(b, 8, n, 128), t(b, 1, 8, 128).transpose(1, 2)),  # type: ignore[misc]
            lambda *pieces: torch.cat(pieces, 2),
        )
    yield Case("40 of 300 x 4096", lambda: [t(300, 4096) for _ in range(40)], lambda *pieces: torch.cat(pieces))
    yield Case("40 of 1000001", lambda: [t(1000001) for _ in range(40)], lambda *pieces: torch.cat(pieces))


@kind("stack", "other")
def stack(t: Tensors) -> Iterator[Case]:
    yield Case("146 numbers", lambda: [t() for _ in range(146)], lambda *pieces: torch.stack(pieces))
    yield Case("2 of 6400 x 4096, last dim", lambda: (t(6400, 4096), t(6400, 4096)), lambda *x: torch.stack(x, -1))


_MOVES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "flip, columns": lambda x: x.flip(1),
    "roll": lambda x: x.roll(3, 1),
    "constant_pad_nd": lambda x: F.pad(x, (1, 2)),
    "slice_backward": lambda x: torch.ops.aten.slice_backward(x.view(-1, 64), (x.numel() // 64, 128), 1, 64, 128, 1),
    "select_backward": lambda x: torch.ops.aten.select_backward(x[:64], (64, 197, x.shape[1]), 1, 0),
    "tril": torch.tril,
    "unfold_backward": lambda x: torch.ops.aten.unfold_backward(x.view(64, -1, 4), (64, x.numel() // 128 + 2), 1, 4, 2),
    "_chunk_cat": lambda x: torch.ops.aten._chunk_cat([x[:4096], x[4096:6001], x[0], x[1]], 0, 8),
    "arange": lambda x: torch.arange(x.numel() // 4, device=x.device),
    "eye": lambda x: torch.eye(len(x), device=x.device),
}


@kind("movement", "other")
def moves(t: Tensors) -> Iterator[Case]:
    for name, run in _MOVES.items():
        yield Case(f"{name}, 6400 x 4096", lambda: (t(6400, 4096),), run)
