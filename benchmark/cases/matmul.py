"""Matrix products. Sizes are given as M x N x K; for a linear layer, as tokens x outputs x inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

# (model, outputs, inputs, the numbers of tokens for the forward product, the input's gradient and the weight's)
LAYERS = [
    ("Llama-1B", 2048, 2048, (512, 8192, 4096)),
    ("Llama-1B", 512, 2048, (8192, 512, 16384)),
    ("Llama-1B", 8192, 2048, (4096, 16384, 512)),
    ("Llama-1B", 2048, 8192, (16384, 1024, 8192)),
    ("Llama-1B", 128256, 2048, (2048, 2048, 2048)),
    ("Llama-8B", 4096, 4096, (512, 3000, 16384)),
    ("Llama-8B", 1024, 4096, (4096, 16384, 512)),
    ("Llama-8B", 14336, 4096, (512, 4096, 3000)),
    ("Llama-8B", 4096, 14336, (3000, 512, 4096)),
    ("BERT", 768, 768, (12288, 512, 4096)),
    ("BERT", 3072, 768, (12288, 4096, 512)),
    ("BERT", 768, 3072, (12288, 16384, 16384)),
    ("BERT", 768, 768, (512, 4096, 16384)),
    ("BERT", 3072, 768, (2048, 512, 4096)),
]
# (model, outputs, inputs, numbers of tokens)
DECODING = [
    ("Llama-1B", 2048, 2048, (1, 16)),
    ("Llama-1B", 512, 2048, (1, 32)),
    ("Llama-1B", 8192, 2048, (1, 64)),
    ("Llama-1B", 2048, 8192, (1, 8, 64)),
    ("Llama-1B", 128256, 2048, (1, 4)),
    ("Llama-8B", 4096, 4096, (2, 64)),
    ("Llama-8B", 14336, 4096, (1, 16)),
    ("Llama-8B", 4096, 14336, (1, 32)),
    ("BERT", 3072, 768, (8,)),
]


def _case(m: int, n: int, k: int, make: Callable[[], Any], run: Any = torch.mm, note: str = "", batch: int = 1) -> Case:
    sizes = " x ".join(map(str, (m, n, k) if batch == 1 else (batch, m, n, k)))
    return Case(f"{note} {sizes}".strip(), make, run, flops=2.0 * batch * m * n * k)


def _forward(t: Tensors, m: int, n: int, k: int, model: str = "") -> Case:
    return _case(m, n, k, lambda: (t(m, k), t(n, k), *([t(n)] if model == "BERT" else [])), F.linear, model)


def _input_gradient(t: Tensors, m: int, n: int, k: int, model: str = "") -> Case:
    return _case(m, n, k, lambda: (t(m, n), t(n, k)), note=model)


def _weight_gradient(t: Tensors, m: int, n: int, k: int, model: str = "") -> Case:
    return _case(m, n, k, lambda: (t(m, n).t(), t(m, k)), note=model)


@kind("mm", "gemm")
def large(t: Tensors) -> Iterator[Case]:
    yield _input_gradient(t, 4096, 4096, 4096)
    yield from (_forward(t, *sizes) for sizes in ((8192, 8192, 8192), (4096, 14336, 4096), (4096, 3072, 768)))


@kind("linear, forward", "linear")
def forward(t: Tensors) -> Iterator[Case]:
    yield from (_forward(t, tokens[0], n, k, model) for model, n, k, tokens in LAYERS)


@kind("linear, input's gradient", "linear")
def input_gradient(t: Tensors) -> Iterator[Case]:
    yield from (_input_gradient(t, tokens[1], n, k, model) for model, n, k, tokens in LAYERS)


@kind("linear, weight's gradient", "linear")
def weight_gradient(t: Tensors) -> Iterator[Case]:
    yield from (_weight_gradient(t, tokens[2], n, k, model) for model, n, k, tokens in LAYERS)


@kind("linear, 1 to 64 tokens", "decode")
def decoding(t: Tensors) -> Iterator[Case]:
    yield from (_forward(t, m, n, k, model) for model, n, k, tokens in DECODING for m in tokens)


def _scaled(t: Tensors, m: int, n: int, k: int, by_row: bool, fast: bool) -> Case:
    def make() -> tuple[torch.Tensor, ...]:
        fp8, floats = t.of(torch.float8_e4m3fn), t.of(torch.float32)
        return fp8(m, k), fp8(n, k).t(), *((floats(m, 1), floats(1, n)) if by_row else (floats(), floats()))

    def run(*operands: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast)

    return _case(m, n, k, make, run, ("per row" if by_row else "per tensor") + (", fast," if fast else ","))


@kind("scaled_mm", "fp8")
def scaled(t: Tensors) -> Iterator[Case]:
    yield from (_scaled(t, 4096, 14336, 4096, by_row, fast) for by_row in (False, True) for fast in (False, True))
    yield _scaled(t, 1000, 4096, 4096, True, False)
    yield _scaled(t, 16, 14336, 4096, False, False)


def _grouped(t: Tensors, model: str, experts: int, m: int, n: int, k: int, part: str) -> Case:
    """`m` rows, each of which goes to a random expert."""

    def make() -> tuple[torch.Tensor, ...]:
        sizes = torch.bincount(torch.randint(experts, (m,)), minlength=experts)
        ends = sizes.cumsum(0).to(t.device, torch.int32)
        if part == "forward":
            return t(m, k), t(experts, n, k).mT, ends
        return (t(m, n), t(experts, n, k), ends) if part == "input's gradient" else (t(m, n).t(), t(m, k), ends)

    return _case(m, n, k, make, torch.ops.aten._grouped_mm, f"{model}, {experts} experts, {part},")


@kind("grouped_mm", "grouped")
def grouped(t: Tensors) -> Iterator[Case]:
    for part in ("forward", "input's gradient", "weight's gradient"):
        yield _grouped(t, "Mixtral", 8, 8192, 4096, 14336, part)
        yield _grouped(t, "Qwen3-30B", 128, 32768, 1536, 2048, part)
    yield _grouped(t, "Qwen3-30B", 128, 64, 1536, 2048, "forward")


@kind("mm, a vocabulary of 50,257", "other")
def unaligned(t: Tensors) -> Iterator[Case]:
    for name, make in (("forward", _forward), ("input's", _input_gradient), ("weight's", _weight_gradient)):
        yield make(t, 4096, 50257, 768, name)


@kind("mm, other dtypes", "other")
def other_dtypes(t: Tensors) -> Iterator[Case]:
    yield _forward(t.of(torch.float32), 4096, 4096, 1024, "fp32")
    yield _forward(t.of(torch.float32), 128, 512, 512, "fp32")
    yield _input_gradient(t.of(torch.float64), 2048, 2048, 2048, "fp64")
    bytes_ = t.of(torch.int8)
    yield _case(4096, 4096, 4096, lambda: (bytes_(4096, 4096), bytes_(4096, 4096).t()), torch.ops.aten._int_mm, "int8")


@kind("bmm", "other")
def batched(t: Tensors) -> Iterator[Case]:
    yield _case(512, 512, 64, lambda: (t(192, 512, 64), t(192, 512, 64).mT), torch.bmm, batch=192)
    yield _case(512, 64, 512, lambda: (t(192, 512, 512), t(192, 512, 64)), torch.bmm, batch=192)
    yield _case(32, 2048, 1, lambda: (t(4, 32, 1).float(), t(4, 1, 2048).float()), torch.bmm, "fp32", batch=4)


@kind("mv and dot", "other")
def vectors(t: Tensors) -> Iterator[Case]:
    yield _case(8192, 1, 4096, lambda: (t(4096, 8192).t(), t(4096)), torch.mv, "transposed")
    yield _case(5001, 1, 5003, lambda: (t(5001, 5003).float(), t(5003).float()), torch.mv, "fp32")
    yield _case(1, 1, 2**24, lambda: (t(2**24).float(), t(2**24).float()), torch.dot, "fp32")
