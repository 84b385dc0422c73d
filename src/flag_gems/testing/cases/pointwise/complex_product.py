"""`mul` of complex tensors."""

from __future__ import annotations

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import Cases, cases


@cases("mul")
def complex_products(t: Tensors) -> Cases:
    if t.dtype not in (torch.float32, torch.float64):
        return

    def z(*shape: int) -> torch.Tensor:
        return torch.view_as_complex(t(*shape, 2))

    yield call("mul.Tensor", z(2, 33, 9, 32), z(33, 1, 32))
    yield call("mul.Tensor", z(7, 5).t(), t(7))
    yield call("mul.Tensor", z(1031)[1:], 0.3)
    yield call("mul_.Tensor", z(3, 5), z(5).to(torch.complex128))
    yield call("mul_.Tensor", t(5), z(5))
