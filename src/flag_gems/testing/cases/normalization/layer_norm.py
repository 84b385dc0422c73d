"""Layer norm and RMS norm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.testing.hooks import Cases, cases, reference


def large_mean(t: Tensors) -> int:
    """Modest in float64, where no wider reference can tell our rounding from stock's."""
    return {2: 8, 4: 1000, 8: 2}[t.dtype.itemsize]


def _inputs(t: Tensors) -> Iterator[tuple[torch.Tensor, list[int]]]:
    yield t(5, 24), [24]
    yield t(37 if t.on_cpu else 4099, 768), [768]
    yield t(9 if t.on_cpu else 700, 4099), [4099]
    yield t(2, 3, 11008) + 3, [3, 11008]  # too long for one program
    yield t(3, 5, 4, 48)[..., :24].transpose(1, 2), [24]
    yield t(24, 6).t(), [24]
    yield t(6, 24) + large_mean(t), [24]
    yield t(0, 24), [24]


@cases("layer_norm")
def layer_norms(t: Tensors) -> Cases:
    for x, shape in _inputs(t):
        yield call("native_layer_norm", x, shape, t(*shape), t(*shape), 1e-5)
    yield call("native_layer_norm", t(2, 40000) + large_mean(t), [40000], None, None, 1e-5)
    yield call("native_layer_norm", t(5, 24), [24], None, t(48)[::2], 0.5)
    yield call("native_layer_norm", t(5, 24), [24], t(24).float(), t(24).float(), 1e-5)
    yield call("native_layer_norm", t(5, 24).index_fill(0, t.indices(5, 1), torch.nan), [24], t(24), t(24), 1e-5)
    yield call("native_layer_norm", t(5, 24), [5], None, None, 1e-5)
    yield call("native_layer_norm", t(5, 24), [24], t(23), None, 1e-5)


@cases("layer_norm_backward")
def layer_norm_backwards(t: Tensors) -> Cases:
    def case(x: torch.Tensor, shape: list[int], mask: list[bool], dy: torch.Tensor | None = None) -> Cases:
        weight, bias = (t(*shape) if wanted else None for wanted in mask[1:])
        _, mean, rstd = torch.native_layer_norm(x, shape, weight, bias, 1e-5)
        dy = t(*x.shape) if dy is None else dy
        yield call("native_layer_norm_backward", dy, x, shape, mean, rstd, weight, bias, mask)

    for x, shape in _inputs(t):
        yield from case(x, shape, [True, True, True])
    for mask in ([True, False, False], [False, True, True], [True, False, True]):
        yield from case(t(70, 24), [24], mask)
    ragged = t(19, 601)
    yield from case(ragged, [601], [True, True, True])
    ragged = ragged.clone()
    ragged[1::2, 0] = ragged[1::2, -1] = torch.nan  # which must not reach the rows that share their vectors
    yield from case(ragged, [601], [True, False, False])
    yield from case(t(5, 24), [24], [True, True, True], t().expand(5, 24))


@cases("rms_norm")
def rms_norms(t: Tensors) -> Cases:
    for x, shape in _inputs(t):
        yield call("_fused_rms_norm", x, shape, t(*shape), 1e-6)
    yield call("_fused_rms_norm", t(5, 24) * 1e-3, [24], None, None)
    yield call("_fused_rms_norm", t(2, 3, 24, 4).permute(0, 3, 1, 2), [24], t(24), 1e-6)
    yield call("_fused_rms_norm", t(5, 24), [5], None, None).but(declined=True)  # only the GPU kernel checks this


@cases("rms_norm_backward")
def rms_norm_backwards(t: Tensors) -> Cases:
    def case(x: torch.Tensor, shape: list[int], mask: list[bool]) -> Cases:
        weight = t(*shape) if mask[1] else None
        rstd = torch.ops.aten._fused_rms_norm(x, shape, weight, 1e-6)[1].contiguous()
        yield call("_fused_rms_norm_backward", t(*x.shape), x, shape, rstd, weight, mask)

    for x, shape in _inputs(t):
        yield from case(x, shape, [True, True])
    for mask in ([True, False], [False, True]):
        yield from case(t(70, 24), [24], mask)


@reference("_fused_rms_norm_backward")
def rms_norm_backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[int],
    rstd: torch.Tensor,
    weight: torch.Tensor | None,
    mask: Sequence[bool],
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if not x.is_floating_point():
        raise NotImplementedError("rms_norm takes floats")
    wide, dims = compute_type(x.dtype), tuple(range(-len(shape), 0))
    hat, g = x.to(wide) * rstd, dy.to(wide) * (1 if weight is None else weight)
    dx = (g - hat * (g * hat).mean(dims, keepdim=True)) * rstd
    dweight = (dy * hat).reshape(-1, *shape).sum(0)
    return dx.to(x.dtype) if mask[0] else None, dweight.to(x.dtype) if mask[1] else None
