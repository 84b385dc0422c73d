"""The output layer's matmuls, on one chunk of the logits at a time.

A softmax needs whole rows, so forward passes take chunks of tokens. A backward pass that already has each row's
logsumexp takes chunks of the vocabulary: each then finishes its rows of the weight's gradient in one matmul, and only
the input's gradient, which is small, has to be summed in float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.engines.layout import cdiv
from flag_gems.fused.loss.scaling import scaled, scaled_to
from flag_gems.fused.matmul.fused_gemm import is_faster_fused
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type

_CHUNK_BYTES = 2**29
_UNSPLIT_BYTES = 2**25
LEAST_ROWS = 1024  # with fewer, reading the weight and its gradient makes the matmuls memory-bound
_WIDENED_ELEMENTS = 2**24  # of the logits at a time, where a matmul cannot add into float32


def chunk_rows(tokens: int, row_bytes: int) -> int:
    if tokens * row_bytes <= _UNSPLIT_BYTES:
        return max(tokens, 1)
    chunks = max(cdiv(tokens, max(_CHUNK_BYTES // row_bytes, LEAST_ROWS)), 2)
    return cdiv(tokens, chunks * 128) * 128


def empty_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool], accumulator: torch.dtype) -> list[Tensor]:
    kinds = ((x.shape, x.dtype), (weight.shape, accumulator), (weight.shape[:1], accumulator))
    return [x.new_empty(shape if want else (0,), dtype=dtype) for (shape, dtype), want in zip(kinds, wanted)]


@functools.cache
def _has_mixed_addmm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether stock adds a 16-bit matmul into a float32 matrix. CUDA does from torch 2.10, for bfloat16 from sm_80."""
    vendor = get_backend_state().vendor
    if vendor is None or not torch_private.has_kernel("addmm.dtype_out", vendor.dispatch_key):
        return False
    a, total = (torch.zeros(8, 8, dtype=each, device=device) for each in (dtype, torch.float32))
    try:
        torch.addmm(total, a, a, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True


def accumulate(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """`total = beta * total + a @ b`, without rounding to the operands' dtype."""
    if total.dtype is a.dtype:
        total.addmm_(a, b, beta=beta)
    elif a.numel() and _has_mixed_addmm(a.device, a.dtype):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        b, rows = b.to(total.dtype), cdiv(_WIDENED_ELEMENTS, max(len(b), 1))
        for part, left in zip(total.split(rows), a.split(rows)):
            part.addmm_(left.to(total.dtype), b, beta=beta)


def by_token(x: Tensor, factors: Tensor | None) -> Tensor:
    return x if factors is None else scaled(x, factors[:, None])


def input_gradient(out: Tensor, grad_logits: Tensor, weight: Tensor, factors: Tensor | None) -> None:
    """`out = factors[:, None] * grad_logits @ weight`, rounded once."""
    if factors is None:
        torch.mm(grad_logits, weight, out=out)
    else:
        total = out.new_empty(out.shape, dtype=factors.dtype)
        accumulate(total, grad_logits, weight, beta=0)
        out.copy_(scaled_to(total, factors[:, None], out.dtype))


class Head(NamedTuple):
    """The logits `linear(x, weight, bias)`, not computed."""

    x: Tensor  # (tokens, hidden)
    weight: Tensor  # (classes, hidden)
    bias: Tensor | None

    def check(self, chunk_size: int | None) -> None:
        x, weight, bias = self
        valid(x.dtype in FLOATS and weight.dtype is x.dtype, "the input and the weight must be floats of one dtype")
        valid(x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1], "the input does not fit the weight")
        valid(bias is None or bias.shape == weight.shape[:1], "the bias must have one element for each class")
        valid(chunk_size is None or chunk_size > 0, "chunk_size must be positive")

    def suits_epilogue(self, cap: float | None, details: bool = False) -> bool:
        """Whether to take the softmax's statistics from `head.head_statistics`."""
        (classes, hidden), name = self.weight.shape, "head_details" if details else "head"
        return self.bias is None and cap is None and is_faster_fused(name, (self.x, self.weight), [classes], hidden)

    def of_tokens(self, tokens: slice | Tensor | None) -> Head:
        return self if tokens is None else self._replace(x=self.x[tokens])

    def of_classes(self, classes: slice) -> Head:
        return Head(self.x, self.weight[classes], None if self.bias is None else self.bias[classes])

    def new_buffer(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """Room for a chunk of the logits. Its rows are aligned, whatever the number of classes."""
        width: Any = torch.sym_min(columns, self.weight.shape[0])
        shape = torch.sym_min(rows, self.x.shape[0]), cdiv(width, 8) * 8
        return self.x.new_empty(shape, dtype=dtype)

    def logits(self) -> Tensor:
        with torch.autocast(self.x.device.type, enabled=False):
            return torch.nn.functional.linear(*self)

    def logits_in(self, buffer: Tensor) -> Tensor:
        x, weight, bias = self
        logits = buffer[: len(x), : len(weight)]
        if logits.dtype is not x.dtype:
            accumulate(logits, x, weight.t(), beta=0)
            return logits if bias is None else logits.add_(bias)
        return torch.mm(x, weight.t(), out=logits) if bias is None else torch.addmm(bias, x, weight.t(), out=logits)


def slices(length: int, step: int) -> Iterator[slice]:
    """At least one, so that an empty input takes the same path."""
    return (slice(start, start + step) for start in range(0, max(length, 1), step))


def chunk_columns(head: Head, chunk_size: int | None, bytes_per_logit: int) -> int:
    """How many classes a chunk of the vocabulary has. `chunk_size` sets its memory to that of so many tokens."""
    tokens, classes = max(len(head.x), 1), len(head.weight)
    if chunk_size:
        return cdiv(chunk_size * classes, tokens * 8) * 8
    return chunk_rows(classes, 2 * tokens * bytes_per_logit)  # half the forward's, as the gradients exist by now


def gradients_by_classes(
    head: Head, columns: int, wanted: Sequence[bool], grad_logits_of: Callable[[slice], Tensor],
    factors: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """Of the input, the weight and the bias, from the gradient of each chunk of `columns` classes.

    That gradient may lack a factor for each token.
    """
    x, weight = by_token(head.x, factors if wanted[1] else None), head.weight
    _, grad_weight, grad_bias = empty_gradients(x, weight, (False, *wanted[1:]), x.dtype)
    grad_x = x.new_empty(x.shape if wanted[0] else (0,), dtype=compute_type(x.dtype))
    for classes in slices(len(weight), columns):
        grad_logits = grad_logits_of(classes)
        if wanted[0]:
            accumulate(grad_x, grad_logits, weight[classes], beta=1 if classes.start else 0)
        if wanted[1]:
            torch.mm(grad_logits.t(), x, out=grad_weight[classes])
        if wanted[2] and factors is None:
            torch.sum(grad_logits, 0, out=grad_bias[classes])
        elif wanted[2] and factors is not None:
            torch.mv(grad_logits.t(), factors.to(x.dtype), out=grad_bias[classes])
    if wanted[0] and factors is not None:
        grad_x = scaled_to(grad_x, factors[:, None], x.dtype)
    return [grad_x.to(x.dtype), grad_weight, grad_bias]


def is_capturing() -> bool:
    """Whether the work is being recorded in a device graph, where the host cannot wait for a result."""
    return getattr(torch.get_device_module(get_backend_state().device_name), "is_current_stream_capturing", bool)()


def counted_tokens(mask: Tensor) -> Tensor | None:
    """The positions where `mask` is true, or None if every token has to be computed. Waits for the device."""
    if is_capturing():
        return None
    positions = mask.nonzero()[:, 0]
    return None if len(positions) == len(mask) else positions


def for_all_tokens(values: Tensor, positions: Tensor | None, tokens: int, dim: int = 0, fill: int = 0) -> Tensor:
    """Puts the results for `counted_tokens` in their places."""
    if positions is None:
        return values
    shape = (*values.shape[:dim], tokens, *values.shape[dim + 1 :])
    return values.new_full(shape, fill).index_copy_(dim, positions, values)


def at_temperature(scale: float, cap: float | None, temperature: float) -> tuple[float, float | None]:
    """The scale and the softcap that also divide the logits by `temperature`."""
    if not temperature > 0:
        raise ValueError(f"the temperature must be positive, not {temperature}")
    return scale / temperature, None if cap is None else cap / temperature
