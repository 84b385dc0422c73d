"""Matmul."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, backward, call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import HALVES
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, comparison, reference


@cases("mm")
def matrices(t: Tensors) -> Cases:
    yield call("mm", t(5, 7), t(7, 3))
    yield call("mm", t(200, 136), t(264, 136).t())
    yield call("mm", t(77, 131), t.unaligned(131, 67))
    yield call("mm", t(72, 2056), t(2056, 40))  # split along K
    yield call("mm", t(1, 520), t(37, 520).t())
    yield call("mm", t(1, 1400), t(1400, 72))
    yield call("mm", t(3, 0), t(0, 4))
    yield call("mm", t(0, 3), t(3, 4))
    yield call("mm", t(1, 1).expand(40, 72), t(72, 24))
    yield call("mm", t(2, 3), t(4, 2))
    yield call("mm", t(3), t(3, 2))
    if t.dtype is torch.bfloat16:
        yield call("mm", t(200, 136), t(136, 264))
        yield call("mm", t(136, 200).t(), t(136, 264))
        yield call("mm", t(136, 200).t(), t(264, 136).t())
        yield call("mm", t(200, 136), t(131, 136).t())  # rows of the result are not aligned
        yield call("mm", t(7, 520), t(200, 520).t())
        yield call("mm", t(40, 520), t(200, 520).t())
        yield call("mm.out", t(136, 72), t(72, 80), out=t(80, 136).t())
    if t.dtype is torch.bfloat16 and not t.on_cpu:  # more tiles than SMs
        yield call("mm", t(4100, 200), t(4088, 200).t())
        yield call("mm", t(8200, 768).t(), t(8200, 760))
    if t.dtype is torch.float16 and not t.on_cpu:
        yield call("mm", t(200, 1096).t(), t(1032, 200).t())


@cases("addmm", "addmm_activation")
def matrices_with_addend(t: Tensors) -> Cases:
    yield call("addmm", t(3), t(5, 7), t(7, 3), beta=2, alpha=-0.5)
    yield call("addmm", t(376), t(250, 72), t(376, 72).t())
    yield call("addmm_", t(136, 80), t(136, 72), t(72, 80), beta=0.5, alpha=3)
    yield call("addmm", t(40), t(1, 520), t(40, 520).t())
    yield call("addmm", t(5, 3) * math.nan, t(5, 7), t(7, 3), beta=0)
    yield call("addmm", t(5, 1), t(5, 0), t(0, 3), beta=2)
    yield call("addmm", t(4), t(5, 7), t(7, 3))
    yield call("addmm_", t(3), t(5, 7), t(7, 3))
    if t.dtype is torch.bfloat16:
        yield call("addmm", t(24, 1), t(24, 4104), t(40, 4104).t(), alpha=0.25)
    if t.dtype is torch.bfloat16 and not t.on_cpu:
        yield call("addmm", t(768), t(5600, 136), t(768, 136).t())
    for use_gelu in (False, True):
        yield call("_addmm_activation", t(3), t(5, 7), t(7, 3), use_gelu=use_gelu)
    yield call("_addmm_activation", t(80), t(136, 72) / 8, t(80, 72).t(), use_gelu=True)


@cases("bmm", "baddbmm", "addbmm")
def batches(t: Tensors) -> Cases:
    yield call("bmm", t(1, 32, 1).expand(3, 32, 1), t(3, 1, 21))
    yield call("bmm", t(72, 3, 40).transpose(0, 1), t(3, 80, 40).mT)
    yield call("bmm", t(2, 1, 200), t(2, 200, 24))
    yield call("bmm", t(2, 3, 4), t(3, 4, 5))
    yield call("baddbmm", t(3, 1, 5), t(3, 4, 6), t(3, 6, 5), beta=-1, alpha=2)
    yield call("baddbmm", t(3, 72, 80), t(3, 72, 72), t(1, 72, 80).expand(3, 72, 80), alpha=0.125)
    yield call("baddbmm", t(2, 4, 5) * math.nan, t(2, 4, 6), t(2, 6, 5), beta=0)
    if t.dtype is torch.bfloat16 and not t.on_cpu:
        yield call("baddbmm", t(9, 1, 520), t(9, 264, 72), t(1, 72, 520).expand(9, 72, 520), alpha=0.125)
        yield call("bmm.dtype", t(9, 264, 72), t(9, 520, 72).mT, torch.float32)
    yield call("addbmm", t(5), t(3, 4, 6), t(3, 6, 5), beta=2, alpha=3)
    yield call("addbmm", t(72, 24), t(3, 72, 40), t(3, 40, 24))
    yield call("addbmm", t(4, 5), t(0, 4, 6), t(0, 6, 5), beta=2)


EXPECTED_DECLINES["bmm"] = {"stock does not resize this output"}
EXPECTED_DECLINES["addbmm"] = {"the output has the wrong shape"}


@cases("mm", "bmm", "addmm", "baddbmm")
def wider_results(t: Tensors) -> Cases:
    if t.dtype in HALVES:
        yield call("mm.dtype", t(136, 72), t(72, 80), torch.float32)
        yield call("bmm.dtype", t(2, 5, 7), t(2, 7, 3), torch.float32)
        yield call("addmm.dtype", t(5, 3).float(), t(5, 7), t(7, 3), torch.float32, beta=2, alpha=3)
        yield call("baddbmm.dtype", t(2, 5, 3).float(), t(2, 5, 7), t(2, 7, 3), torch.float32, beta=2, alpha=3)


def _into(result: torch.Tensor, out: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return out[0].resize_(result.shape).copy_(result) if out else result


@reference("_addmm_activation", "_addmm_activation.out")
def _activated_product(addend: Any, a: Any, b: Any, beta: Any, alpha: Any, use_gelu: bool, *out: Any) -> Any:
    """On a GPU, stock's float64 GELU is off by 3e-10, so it cannot be its own reference."""
    sums, form = torch.addmm(addend, a, b, beta=beta, alpha=alpha), "none" if a.is_cpu else "tanh"
    return _into(torch.nn.functional.gelu(sums, approximate=form) if use_gelu else sums.relu(), out)


@reference("mm.dtype", "bmm.dtype", "mm.dtype_out", "bmm.dtype_out")
def _wider_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, *out: torch.Tensor) -> torch.Tensor:
    return _into(a.to(dtype) @ b.to(dtype), out)


@reference("addmm.dtype", "baddbmm.dtype", "addmm.dtype_out", "baddbmm.dtype_out")
def _wider_sum(addend: Any, a: Any, b: Any, dtype: torch.dtype, beta: float, alpha: float, *out: Any) -> torch.Tensor:
    return _into(beta * addend.to(dtype) + alpha * _wider_product(a, b, dtype), out)


@cases("mv", "addmv", "dot", "vdot", "addr")
def vectors(t: Tensors) -> Cases:
    yield call("mv", t(37, 300), t(600)[::2])
    yield call("mv", t(4, 3), t(4))
    yield call("addmv", t(72), t(200, 72).t(), t(200), beta=0.5, alpha=2)
    yield call("addmv", t(4), t(4, 0), t(0), beta=3)
    yield call("dot", t(150_001), t(150_001))
    yield call("dot", t(3), t(4))
    for key in ("dot", "vdot"):
        yield call(key, t(9), t(9))
        yield call(key, t(0), t(0))
    yield call("addr", t(40, 56), t(40), t(56))
    yield call("addr", t(6), t(5), t(6), beta=0, alpha=2)


@cases("int_mm")
def integers(t: Tensors) -> Cases:
    yield call("_int_mm", t(32, 16), t(8, 16).t())
    yield call("_int_mm", t(200, 272) * 14, (t(136, 272) * 14).t())
    yield call("_int_mm", t(96, 128), t(128, 64))
    yield call("_int_mm", t(32, 16), t(8, 8))


@cases("scaled_mm")
def scaled(t: Tensors) -> Cases:
    weights, floats, halves = t.of(torch.float8_e4m3fn), t.of(torch.float32), t.of(torch.bfloat16)
    for m, n, k in ((5, 16, 32), (200, 144, 272), (1, 48, 528)):
        a, b = t(m, k), weights(n, k).t()
        yield call("_scaled_mm", a, b, floats(), floats(), out_dtype=torch.float16)
        if not t.on_cpu:  # stock has no scales by row there
            yield call("_scaled_mm", a, b, floats(m, 1), floats(1, n), halves(n), None, torch.bfloat16, m > 100)
    if not t.on_cpu:  # several waves of tiles
        a, b = t(2312, 400), weights(2064, 400).t()
        for fast in (False, True):
            yield call("_scaled_mm", a, b, floats(2312, 1), floats(1, 2064), halves(2064), None, torch.bfloat16, fast)
    yield call("_scaled_mm", t(16, 32), weights(16, 48).t(), floats(), floats(), out_dtype=torch.float32)


EXPECTED_DECLINES["scaled_mm"] = {"an operand is not contiguous along K", "a strided output"}


@reference("_scaled_mm", "_scaled_mm.out")
def _scaled_product(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, _: Any, dtype: Any, *rest: Any) -> Any:
    result = a.double() @ b.double() * scale_a * scale_b
    return _into((result if bias is None else result + bias).to(dtype), rest[1:])


@comparison("_scaled_mm", "_scaled_mm.out")
def _close_for_short_accumulators(case: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """Tensor cores keep about 14 bits of a sum of fp8 products."""
    compare.assert_accurate(ours[0], stock[0], exact[0], floor=2**-10 * exact[0].abs().max().item())


@cases("grouped_mm")
def groups(t: Tensors) -> Cases:
    def ends(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=t.device)

    uneven, even = ends(3, 3, 150, 200), ends(8, 8, 72, 96)

    def experts() -> None:
        backward(torch.ops.aten._grouped_mm(t(200, 72, grad=True), t(4, 136, 72, grad=True).mT, uneven))

    yield experts
    yield call("_grouped_mm", t(4, 24, 72), t(96, 72).t(), even)
    yield call("_grouped_mm", t(24, 96), t(96, 40), even)
    yield call("_grouped_mm", t(2, 24, 16), t(2, 12, 16).mT)
    yield call("_grouped_mm", t(96, 16), t(3, 16, 8), even)
    if t.dtype is torch.bfloat16:
        yield call("_grouped_mm", t(6, 72), t(40, 24, 72).mT, ends(*(i // 6 for i in range(40))))
    if t.dtype is torch.bfloat16 and not t.on_cpu:  # more tiles than SMs, and runs of empty groups
        many, aligned = ends(0, 0, 5, 70, 70, 70, 1333, 2100, 2100), ends(0, 8, 8, 136, 1336, 2104)
        yield call("_grouped_mm", t(2100, 136), t(9, 136, 2056), many)
        yield call("_grouped_mm", t(2100, 520).t(), t(2100, 776), many)
        yield call("_grouped_mm", t(136, 2104).t(), t(6, 2056, 136).mT, aligned)
        yield call("_grouped_mm", t(6, 2056, 136), t(2104, 136).t(), aligned)
        yield call("_grouped_mm", t(520, 2104), t(776, 2104).t(), aligned)


@reference("_grouped_mm")
def _product_by_groups(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None, *_: Any) -> torch.Tensor:
    if ends is None:
        return a @ b
    ranges = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, each] @ b[each] for each in ranges])
    if a.ndim == 2:
        return torch.cat([a[each] @ matrix for each, matrix in zip(ranges, b)])
    return torch.cat([matrix @ b[:, each] for each, matrix in zip(ranges, a)], 1)
