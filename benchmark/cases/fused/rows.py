"""The fused matmul and the fused ops on rows, against eager formulas, in the suite `fused`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flag_gems
from flag_gems.benchmark.case import Case, kind
from flag_gems.benchmark.cases.fused.serving import near
from flag_gems.fused.hadamard.reference import hadamard
from flag_gems.harness.tensors import Tensors


@kind("fused matmul_bias_activation", "fused")
def matmul(t: Tensors) -> Iterator[Case]:
    def make(m: int, n: int, k: int) -> Any:
        return t(m, k), t(k, n) / k**0.5, t(n)

    def eager(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        return torch.addmm(bias, a, b).relu_()

    for m, n, k in ((8192, 4096, 1024), (16, 4096, 4096)):
        run = flag_gems.matmul_bias_activation
        yield Case(f"{m} x {n} x {k}", partial(make, m, n, k), run, 2 * m * n * k, check=near, stock=eager)


@kind("fused scaled_softmax", "fused")
def softmax(t: Tensors) -> Iterator[Case]:
    def eager_backward(grad: Tensor, y: Tensor) -> Tensor:
        return torch.ops.aten._softmax_backward_data(grad, y, -1, y.dtype) * 0.125

    shape = (4, 16, 1024, 1024)
    forward = partial(flag_gems.scaled_softmax_forward, scale_factor=0.125)
    yield Case("forward 65536 x 1024", lambda: (t(*shape),), forward, stock=lambda x: (x * 0.125).softmax(-1))
    backward = partial(flag_gems.scaled_softmax_backward, scale_factor=0.125)
    yield Case(
        "backward 65536 x 1024", lambda: (t(*shape), t(*shape).softmax(-1)), backward, check=near, stock=eager_backward
    )


@kind("fused hadamard_transform", "fused")
def hadamard_transform(t: Tensors) -> Iterator[Case]:
    """Stock multiplies by the matrix, which at these sizes is faster than an eager butterfly."""

    def make(rows: int, size: int) -> Any:
        return t(rows, size), hadamard(torch.eye(size, device=t.device, dtype=t.dtype), 1.0)

    def run(x: Tensor, matrix: Tensor) -> Tensor:
        return flag_gems.hadamard_transform(x)

    for rows, size in ((262144, 128), (8192, 4096)):
        traffic = 2 * rows * size * t.dtype.itemsize
        yield Case(f"{rows} x {size}", partial(make, rows, size), run, bytes=traffic, check=near, stock=torch.mm)


@kind("fused pack_seq", "fused")
def packing(t: Tensors) -> Iterator[Case]:
    """Both sides wait for the lengths."""

    def is_token(lengths: Tensor, longest: int) -> Tensor:
        return torch.arange(longest, device=t.device) < lengths[:, None]

    def eager(x: Tensor, lengths: Tensor) -> Tensor:
        mask = is_token(lengths, int(lengths.max()))
        return x.new_zeros((*mask.shape, x.shape[1])).index_put_((mask,), x)

    def make(*shape: int) -> Any:
        return t(*shape), torch.arange(8, 520, 8, device=t.device)

    pack = partial(flag_gems.pack_seq_triton, pad_value=0)
    yield Case("pack 64 x 512 x 2048", partial(make, 16640, 2048), pack, stock=eager, on_wall=True)
    yield Case(
        "unpack 64 x 512 x 2048", partial(make, 64, 512, 2048), flag_gems.unpack_seq_triton,
        stock=lambda padded, lengths: padded[is_token(lengths, 512)], on_wall=True,
    )  # fmt: skip


@kind("fused top_k_per_row", "fused")
def top_k_per_row(t: Tensors) -> Iterator[Case]:
    def make(rows: int, width: int) -> Any:
        return t.of(torch.float32)(rows, width), (width - t.indices(width // 2, rows)).int()

    def run(k: int, logits: Tensor, ends: Tensor) -> Tensor:
        indices = ends.new_empty((len(ends), k))
        flag_gems.top_k_per_row_decode(logits, 1, ends, indices, len(ends), *logits.stride(), k)
        return indices

    def eager(k: int, logits: Tensor, ends: Tensor) -> Tensor:
        is_past = torch.arange(logits.shape[1], device=t.device) >= ends[:, None]
        return logits.masked_fill(is_past, -torch.inf).topk(k).indices.int()

    def agree(ours: Tensor, theirs: Tensor) -> bool:
        """Equal logits may come in either order."""
        return bool((ours == theirs).float().mean() > 0.99)

    for rows, width, k in ((64, 131072, 1024), (2048, 16384, 2048), (1, 131072, 512)):
        label = f"{rows} x {width}, k = {k}"
        yield Case(label, partial(make, rows, width), partial(run, k), check=agree, stock=partial(eager, k))
