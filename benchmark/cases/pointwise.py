"""Pointwise ops and copies: about 100 MB an operand in the `memory` suite, 1 to 10 MB in `mid`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import dtype_name

LARGE = [(12800, 4096), (4001, 14336), (1021, 50257)]
MID = [(2048, 768), (513, 4096)]


def _matrix_kind(name: str, make: Callable[[Tensors, int, int], Any], run: Callable[..., Any]) -> None:
    for suite, shapes in (("memory", LARGE), ("mid", MID)):

        def cases(t: Tensors, shapes: list[tuple[int, int]] = shapes) -> Iterator[Case]:
            for m, n in shapes:
                yield Case(f"{m} x {n}", lambda m=m, n=n: make(t, m, n), run)  # type: ignore[misc]

        kind(name, suite)(cases)


_matrix_kind("add", lambda t, m, n: (t(m, n), t(m, n)), torch.add)
_matrix_kind("add, broadcast row", lambda t, m, n: (t(m, n), t(n)), torch.add)
_matrix_kind("mul, broadcast column (fp32)", lambda t, m, n: (t(m // 2, n).float(), t(m // 2, 1).float()), torch.mul)
_matrix_kind("add, one operand transposed", lambda t, m, n: (t(m, n), t(n, m).t()), torch.add)
_matrix_kind("gelu", lambda t, m, n: (t(m, n),), F.gelu)
_matrix_kind("silu_backward", lambda t, m, n: (t(m, n), t(m, n)), torch.ops.aten.silu_backward)
_matrix_kind("where", lambda t, m, n: (t.of(torch.bool)(m, n), t(m, n), t(m, n)), torch.where)
_matrix_kind("cast to fp32", lambda t, m, n: (t(m, n),), torch.Tensor.float)
_matrix_kind("transposing copy", lambda t, m, n: (t(n, m).t(),), torch.Tensor.contiguous)


def _rotary(t: Tensors, batch: int, tokens: int, heads: int, size: int) -> Case:
    def make() -> tuple[torch.Tensor, torch.Tensor]:
        return t(batch, tokens, heads, size).transpose(1, 2), t(batch, 1, tokens, size)

    return Case(f"{batch} x {heads} x {tokens} x {size}", make, torch.mul)


@kind("mul, permuted 4-d by broadcast (RoPE)", "memory")
def rotary(t: Tensors) -> Iterator[Case]:
    yield from (_rotary(t, 6, 2048, 32, 128), _rotary(t, 13, 2047, 32, 64))


@kind("mul, permuted 4-d by broadcast (RoPE)", "mid")
def rotary_mid(t: Tensors) -> Iterator[Case]:
    yield _rotary(t, 1, 1001, 32, 64)


def _other(name: str, run: Callable[..., Any], dtype: torch.dtype = torch.bfloat16, operands: int = 1) -> None:
    def cases(t: Tensors) -> Iterator[Case]:
        def make() -> list[torch.Tensor]:
            tensors = [t.of(dtype)(8192, 4096) for _ in range(operands)]
            return [each.abs() + (0.125 if dtype.is_floating_point else 1) for each in tensors]

        yield Case(f"8192 x 4096 {dtype_name(dtype)}", make, run)

    kind(f"pointwise {name}", "other")(cases)


for _name in ("exp", "log", "tanh", "erfinv"):
    _other(_name, getattr(torch, _name))
for _name in ("div", "pow", "atan2"):
    _other(_name, getattr(torch, _name), operands=2)
for _name in ("pow", "floor_divide", "gcd"):
    _other(f"integer {_name}", getattr(torch, _name), torch.int64, 2)
for _name in ("pow", "atan2"):
    _other(f"{_name} (fp32)", getattr(torch, _name), torch.float32, 2)
_other("silu", F.silu)
_other("elu", F.elu)
_other("gelu by tanh", lambda x: F.gelu(x, approximate="tanh"))
_other("gelu_backward", torch.ops.aten.gelu_backward, operands=2)
_other("exp (fp64)", torch.exp, torch.float64)
_other("Chebyshev polynomial", lambda x: torch.special.chebyshev_polynomial_u(x, 5), torch.float32)
for _name in ("airy_ai", "modified_bessel_k0", "modified_bessel_i0", "log_ndtr", "spherical_bessel_j0"):
    _other(f"special {_name}", getattr(torch.special, _name), torch.float32)
_other("special igamma", torch.igamma, torch.float32, 2)
_other("special zeta", lambda s, q: torch.special.zeta(s + 1, q), torch.float32, 2)
_other("special Laguerre polynomial", lambda x: torch.special.laguerre_polynomial_l(x, 5), torch.float32)
_other("cast to bf16", torch.Tensor.bfloat16, torch.float32)
_other("cast to fp8", lambda x: x.to(torch.float8_e4m3fn).view(torch.uint8))
_other("fill", lambda x: x.fill_(2))
_other("clone", torch.clone)
_other("copy of an unaligned slice", lambda x: x[:, 1:-2].contiguous())
_other("copy to channels last", lambda x: x.view(32, 256, 64, 64).contiguous(memory_format=torch.channels_last))
_other(
    "copy of images to channels first", lambda x: x.view(-1)[: 3 << 23].view(32, 512, 512, 3).movedim(3, 1).contiguous()
)
