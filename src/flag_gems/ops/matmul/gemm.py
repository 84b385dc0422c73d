"""`Gemm`: the batched matmul with an epilogue that every op of this family is reduced to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec


class Gemm(NamedTuple):
    """`out = activation(alpha * row_scales * column_scales * (a @ b) + beta * addend)`, all of them 3-d.

    `a` is [batch, M, K], `b` is [batch, K, N], and the others are expanded to `out`. If `out` has one matrix and the
    operands have several, their matmuls are summed, as in `addbmm`. An absent factor is 1.
    """

    out: TensorSpec
    a: TensorSpec
    b: TensorSpec
    addend: TensorSpec | None = None
    alpha: Number | None = None
    beta: Number | None = None
    activation: int = 0  # one of `epilogue`'s
    row_scales: TensorSpec | None = None
    column_scales: TensorSpec | None = None
    fast_accumulation: bool = False  # fp8 may accumulate in the tensor cores' reduced precision throughout

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch of `out`, M, N and K."""
        batch, m, n = self.out.shape
        return batch, m, n, self.a.shape[2]

    @property
    def terms(self) -> int:
        """How many matmuls are summed into each result."""
        return self.a.shape[0] if self.out.shape[0] == 1 else 1

    @property
    def accumulator(self) -> torch.dtype:
        return compute_type(self.a.dtype) if self.a.dtype.is_floating_point else torch.int32

    @property
    def adds_matrix(self) -> bool:
        """Whether the addend varies along both the rows and the columns."""
        return self.addend is not None and all(strides_of(self.addend)[1:])

    def transposed(self) -> Gemm:
        def flip(x: Any) -> Any:
            return None if x is None else x.transpose(1, 2)

        return self._replace(
            out=flip(self.out),
            a=flip(self.b),
            b=flip(self.a),
            addend=flip(self.addend),
            row_scales=flip(self.column_scales),
            column_scales=flip(self.row_scales),
        )

    def narrow(self, dim: int, start: int, count: int) -> Gemm:
        """The GEMM for some rows (`dim` 1) or columns (`dim` 2) of the result."""

        def cut(x: Any) -> Any:
            return None if x is None else x.narrow(dim, start, count)

        names = ("out", "a" if dim == 1 else "b", "addend", "row_scales", "column_scales")
        return self._replace(**{name: cut(getattr(self, name)) for name in names})

    def features(self) -> dict[str, Any]:
        """For heuristics and routing. `layout` has an `n` for each row-major operand and a `t` for any other."""
        batch, m, n, k = self.sizes
        return dict(
            dtype=self.a.dtype,
            batch=batch,
            m=m,
            n=n,
            k=k,
            gflop=2e-9 * batch * self.terms * m * n * k,
            layout="tn"[self.a.strides[2] == 1] + "tn"[self.b.strides[2] == 1],
            addend=self.addend is not None,
        )


PlanGemm = Callable[[PlanBuilder, Gemm], None]


@triton.jit
def _begin_at_once():
    pass


class Start(NamedTuple):
    """How a kernel starts: in stream order, or early by programmatic dependent launch."""

    begin: triton.JITFunction  # the kernel calls it before it touches global memory
    options: dict[str, Any]  # for the launch


IN_ORDER = Start(_begin_at_once, {})


def as_batch(x: TensorSpec) -> TensorSpec:
    """With leading dims of size 1 up to three."""
    shape, strides = (1, 1, 1, *x.shape)[-3:], (0, 0, 0, *x.strides)[-3:]
    return TensorSpec(x.operand_index, shape, strides, x.dtype, x.aligned, x.on_host, x.byte_offset)


def strides_of(x: TensorSpec) -> tuple[int, ...]:
    """With 0 for the stride of a dim of size 1, which is arbitrary and would select variants."""
    return tuple([stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)])


def length(size: int, *strides: int) -> int | Opaque:
    """A size as a kernel argument. It selects a variant only if a tensor is contiguous along it, for vector loads."""
    return size if 1 in strides else Opaque(size)
