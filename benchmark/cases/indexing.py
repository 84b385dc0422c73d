"""Ops whose addresses come from data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors


def _tokens(t: Tensors, vocabulary: int, n: int, spread: str) -> torch.Tensor:
    if spread == "Zipf":
        return (vocabulary ** torch.rand(n, device=t.device)).long() - 1
    tokens = t.indices(vocabulary, n)
    return torch.where(t.of(torch.bool)(n), vocabulary - 1, tokens) if spread == "half padding" else tokens


def _embedding_backward(t: Tensors, n: int, vocabulary: int, size: int, spread: str = "uniform") -> Case:
    return Case(
        f"{n} tokens, {spread}, into {vocabulary} x {size}",
        lambda: (t(n, size), _tokens(t, vocabulary, n, spread)),
        lambda grad, tokens: torch.ops.aten.embedding_dense_backward(grad, tokens, vocabulary, -1, False),
    )


@kind("embedding backward", "memory")
def embedding_backward(t: Tensors) -> Iterator[Case]:
    yield _embedding_backward(t, 12800, 32000, 4096)
    yield _embedding_backward(t, 8192, 128256, 2048, "Zipf")
    yield _embedding_backward(t, 65521, 50257, 768, "half padding")


@kind("embedding backward", "mid")
def embedding_backward_mid(t: Tensors) -> Iterator[Case]:
    yield from (_embedding_backward(t, 2048, 4001, 768), _embedding_backward(t, 6144, 512, 768))


@kind("embedding backward, other tables", "other")
def embedding_backward_other(t: Tensors) -> Iterator[Case]:
    yield from (_embedding_backward(t, 12288, 2, 768), _embedding_backward(t, 262144, 32, 12))
    yield from (_embedding_backward(t, 128, 1024, 768), _embedding_backward(t, 1000003, 1000000, 64))


@kind("embedding", "other")
def embedding(t: Tensors) -> Iterator[Case]:
    for n, vocabulary, size in ((8192, 128256, 2048), (12288, 30522, 768), (1, 32000, 4096)):
        yield Case(
            f"{n} of {vocabulary} x {size}",
            lambda n=n, v=vocabulary, d=size: (t.indices(v, n), t(v, d)),  # type: ignore[misc]
            F.embedding,
            bytes=4 * n * size,
        )


def _rows(t: Tensors, n: int, rows: int, size: int) -> Case:
    return Case(
        f"{n} of {rows} x {size}",
        lambda: (t(rows, size), t.indices(rows, n)),
        lambda x, index: x.index_select(0, index),
        bytes=4 * n * size,
    )


def _gather(t: Tensors, rows: int, size: int, n: int) -> Case:
    return Case(f"{n} of {size}, {rows} rows", lambda: (t(rows, size), t.indices(size, rows, n)), _gather_last)


def _gather_last(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return x.gather(-1, index)


@kind("index_select of rows", "memory")
def index_select(t: Tensors) -> Iterator[Case]:
    yield from (_rows(t, 12800, 32000, 4096), _rows(t, 65521, 200000, 768), _rows(t, 1021, 4000, 50257))


@kind("index_select of rows", "mid")
def index_select_mid(t: Tensors) -> Iterator[Case]:
    yield from (_rows(t, 2048, 8000, 768), _rows(t, 513, 2000, 4096))


@kind("gather", "memory")
def gather(t: Tensors) -> Iterator[Case]:
    yield from (_gather(t, 12800, 4096, 4096), _gather(t, 12800, 4096, 1024), _gather(t, 509, 50257, 50257))


@kind("gather", "mid")
def gather_mid(t: Tensors) -> Iterator[Case]:
    yield _gather(t, 1025, 768, 768)


def _other(name: str, cases: Callable[[Tensors], dict[str, tuple[Callable[[], Any], Callable[..., Any]]]]) -> None:
    kind(name, "other")(lambda t: [Case(label, make, run) for label, (make, run) in cases(t).items()])


def _order(t: Tensors, *shape: int) -> torch.Tensor:
    return torch.rand(shape, device=t.device).argsort()


def _with_slices(t: Tensors, rows: int, n: int, *size: int) -> tuple[torch.Tensor, ...]:
    return t(rows, *size), t.indices(rows, n), t(n, *size)


def _accumulate(x: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return x.index_put((index,), values, accumulate=True)


_other(
    "index",
    lambda t: {
        "16384 rows of 8192 x 2048": (lambda: (t(8192, 2048), t.indices(8192, 16384)), operator.getitem),
        "4M pairs": (lambda: (t(4096, 4096), *t.indices(4096, 2, 1 << 22)), lambda x, i, j: x[i, j]),
        "columns of 4096 x 4096": (lambda: (t(4096, 4096), t.indices(4096, 2001)), lambda x, i: x.index_select(1, i)),
    },
)
_other(
    "index_put",
    lambda t: {
        "8192 rows of 2048": (
            lambda: (t(8192, 2048), _order(t, 8192), t(8192, 2048)),
            lambda x, i, v: x.index_put((i,), v),
        ),
        "accumulate 16384 rows of 2048": (lambda: _with_slices(t, 8192, 16384, 2048), _accumulate),
        "accumulate 100K elements": (lambda: _with_slices(t.of(torch.float32), 50000, 100000), _accumulate),
        "accumulate 4M elements": (lambda: _with_slices(t.of(torch.float32), 1 << 20, 1 << 22), _accumulate),
    },
)
_other(
    "index_add",
    lambda t: {
        "16384 rows of 2048": (lambda: _with_slices(t, 8192, 16384, 2048), lambda x, i, v: x.index_add(0, i, v)),
        "4M elements (fp32)": (
            lambda: _with_slices(t.of(torch.float32), 1 << 20, 1 << 22),
            lambda x, i, v: x.index_add(0, i, v),
        ),
    },
)
_other(
    "index_reduce",
    lambda t: {
        f"{how}, 200K rows of 64 (fp32)": (
            lambda: _with_slices(t.of(torch.float32), 20000, 200000, 64),
            lambda x, i, v, how=how: x.index_reduce(0, i, v, how, include_self=False),
        )
        for how in ("amax", "mean")
    },
)
_other(
    "scatter",
    lambda t: {
        "256 x 50257": (lambda: (t(256, 50257), _order(t, 256, 50257)), lambda x, i: x.scatter(1, i, x)),
        "add, 4096 x 4096": (lambda: (t(4096, 4096), t.indices(4096, 4096, 4096)), lambda x, i: x.scatter_add(1, i, x)),
        "add, 4096 x 4096 (uint8)": (
            lambda: (t.of(torch.uint8)(4096, 4096), t.indices(4096, 4096, 4096)),
            lambda x, i: x.scatter_add(1, i, x),
        ),
        "amax, 4096 x 4096 (fp32)": (
            lambda: (t(4096, 4096).float(), t.indices(4096, 4096, 4096)),
            lambda x, i: x.scatter_reduce(1, i, x, "amax"),
        ),
    },
)
_other(
    "masks",
    lambda t: {
        f"{name}, {m} x {n}": (lambda m=m, n=n: (t(m, n), t.of(torch.bool)(m, n)), run)  # type: ignore[misc]
        for m, n in ((8, 2048), (4001, 4096))
        for name, run in {
            "nonzero_static": lambda x, mask: torch.nonzero_static(mask, size=mask.numel() // 2),
            "masked_scatter": lambda x, mask: x.masked_scatter(mask, x),
            "nonzero": lambda x, mask: mask.nonzero(),
            "masked_select": torch.masked_select,
        }.items()
    },
)
_other(
    "repeat_interleave",
    lambda t: {
        "1M runs of 8": (
            lambda: (t.indices(1, 1 << 20) + 8,),
            lambda x: torch.repeat_interleave(x, output_size=1 << 23),
        )
    },
)


@kind("embedding_bag backward", "other")
def embedding_bag_backward(t: Tensors) -> Iterator[Case]:
    def make() -> tuple[torch.Tensor, ...]:
        bags = torch.arange(8192 * 20, device=t.device) // 20
        return t(8192, 128).float(), t(100000, 128).float(), t.indices(100000, len(bags)), bags, bags[:8192] * 0 + 20

    def dense(grad: Any, weight: Any, indices: Any, bags: Any, sizes: Any) -> Any:
        return torch.ops.aten._embedding_bag_dense_backward(grad, indices, bags, sizes, sizes, 100000, False, 1, None)

    def weights(grad: Any, weight: Any, indices: Any, bags: Any, sizes: Any) -> Any:
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(grad, weight, indices, sizes, bags, 0)

    yield from (Case("8192 bags of 20 x 128", make, dense), Case("sample weights of the same", make, weights))
