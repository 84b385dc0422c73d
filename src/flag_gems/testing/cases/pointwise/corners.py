"""What the generated cases of pointwise ops miss: masks, modes, optional arguments and particular numbers."""

from __future__ import annotations

import math
from typing import Any

import torch

from flag_gems.accuracy import compare
from flag_gems.engines.pointwise import pointwise_overloads
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.pointwise.generated import special_pairs
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, comparison, reference

EXPECTED_DECLINES["where"] = {"the mask is not bool"}


@reference("abs")
def _abs_of_bool_too(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.dtype is torch.bool else x.abs()


@cases("where", "masked_fill")
def masks(t: Tensors) -> Cases:
    mask = t.of(torch.bool)
    yield call("where.self", mask(5, 8), t(5, 8), t(5, 8))
    yield call("where.self", mask(8, 5).t(), t(8), t.of(torch.float64)())
    yield call("where.self", mask().cpu(), t(8), t().cpu())
    for value in (1, 2.5, -math.inf, 1e10, t(), t().cpu(), t(1)):
        key = "Tensor" if isinstance(value, torch.Tensor) else "Scalar"
        yield call(f"masked_fill.{key}", t(5, 8), mask(5, 8), value)
    yield call("masked_fill.Scalar", t(8, 5).t(), mask(2, 1, 8), 1)
    yield call("masked_fill_.Scalar", t(8, 5).t(), mask(8), 1)
    yield call("masked_fill_.Scalar", t(8), mask(5, 8), 1)


@cases("div")
def modes(t: Tensors) -> Cases:
    x, y = special_pairs(t, "div")
    for mode in ("floor", "trunc", "round"):
        yield call("div.Tensor_mode", x, y, rounding_mode=mode)
        yield call("div.Scalar_mode", t(40), 4, rounding_mode=mode)


@cases("pow")
def exponents(t: Tensors) -> Cases:
    for exponent in (0, 1, 2, 3, 5, 0.5, -0.5, -1, -2, 2.0):
        yield call("pow.Tensor_Scalar", torch.cat([t(40), t(8).zero_()]), exponent)
    yield call("pow.Scalar", 2, t(5, 8).t())


@cases("clamp")
def bounds(t: Tensors) -> Cases:
    for low, high in ((None, 1), (0, None), (None, None), (2, 1), (0.5, 3), (math.nan, 1), (0, 1e10)):
        yield call("clamp", t.special(), low, high)
    yield call("clamp.Tensor", t(5, 8), None, t(8))
    yield call("clamp_", t(8), 0.5)


@cases("eq", "lt", "sub", "rsub", "remainder")
def numbers(t: Tensors) -> Cases:
    x = torch.cat([t(7), torch.tensor([0.1], device=t.device).to(t.dtype)])
    for key in ("eq.Scalar", "lt.Scalar", "sub.Scalar", "rsub.Scalar", "remainder.Scalar"):
        for number in (0.1, 300, -3, True):
            yield call(key, x, number)


@cases("gelu", "gelu_backward")
def approximations(t: Tensors) -> Cases:
    x = torch.linspace(-7, 7, 2048, device=t.device).to(t.dtype)
    for approximate in ("none", "tanh", "erf"):
        yield call("gelu", x, approximate=approximate)
        yield call("gelu_backward", t(2048), x, approximate=approximate)


@cases("threshold_backward", "leaky_relu_backward", "elu_backward", "rsub")
def operand_order(t: Tensors) -> Cases:
    grad, x = t(5, 8), t(8, 5).t()
    yield call("threshold_backward", grad, x, 0)
    yield call("rsub.Tensor", grad, x, alpha=2)
    for slope in (0.1, -0.1):
        yield call("leaky_relu_backward", grad, x, slope, True)
        yield call("elu_backward", grad, slope, 1, 1, True, x)


@cases("nan_to_num")
def default_replacements(t: Tensors) -> Cases:
    yield call("nan_to_num", t.special())


@comparison(
    *(key for name in ("hardsigmoid", "hardsigmoid_backward", "hardswish") for key in pointwise_overloads(name))
)
def _to_single_precision(call: AtenCall, *results: list[torch.Tensor]) -> None:
    """Stock multiplies by a float32 sixth, even in float64."""
    ours, stock, exact = (each[0] for each in results)
    compare.assert_accurate(ours, stock, exact, tolerance=1e6 if ours.dtype is torch.float64 else 1)


@cases("glu", "glu_backward")
def halves(t: Tensors) -> Cases:
    for dim in (0, 1, 2):
        yield call("glu", t(4, 5, 16), dim)
        yield call("glu_backward", t(4, 5, 16).chunk(2, dim)[0], t(4, 5, 16), dim)


@cases("log_sigmoid_backward", "logit", "logit_backward")
def logistic(t: Tensors) -> Cases:
    x = t.special()
    if t.dtype.is_floating_point:
        yield call("log_sigmoid_backward", t(len(x)), x, torch.ops.aten.log_sigmoid_forward(x)[1])
        yield call("logit_backward", t(len(x) - 1), x[:-1] + 0.0)  # neither NaN nor -0
    yield call("logit", x)
    yield call("logit", x, 0.125)


@reference("_masked_scale")
def _masked_scale(x: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    if not x.is_floating_point():
        raise TypeError("stock takes floats only")
    return x * mask * scale


@cases("_masked_scale")
def masked_scale(t: Tensors) -> Cases:
    yield call("_masked_scale", t(5, 8), t.of(torch.bool)(5, 8).byte(), 1.25)


def _add_relu(x: torch.Tensor, y: Any, alpha: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    """Stock has it on the CPU only."""
    result = torch.ops.aten._add_relu(x.cpu(), y.cpu() if torch.is_tensor(y) else y, alpha=alpha).to(x.device)
    return result if out is None else (out if out.numel() else out.resize_(result.shape)).copy_(result)


reference("_add_relu.Tensor", "_add_relu.Scalar", "_add_relu.out")(_add_relu)
reference("_add_relu_.Tensor", "_add_relu_.Scalar")(lambda x, y, alpha: _add_relu(x, y, alpha, x))


@cases("_add_relu")
def add_relu(t: Tensors) -> Cases:
    yield call("_add_relu.Tensor", t(5, 8), t(5, 8), alpha=2)


@cases("polygamma")
def orders(t: Tensors) -> Cases:
    for order in (-1, 0, 1, 4):
        yield call("polygamma", order, t(40))
    yield call("polygamma_", t(40), 3)


@cases(*(f"special_chebyshev_polynomial_{kind}" for kind in "tuvw"))
def high_degrees(t: Tensors) -> Cases:
    x = torch.linspace(-1.25, 1.25, 41, device=t.device)[:40].to(t.dtype)
    for kind in "tuvw":
        yield call(f"special_chebyshev_polynomial_{kind}.n_scalar", x, 11).but(tolerance=4)


_COARSE = ("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "chebyshev_polynomial_t")


@comparison(*(key for name in _COARSE for key in pointwise_overloads(f"special_{name}")))
def _to_stocks_precision(call: AtenCall, *results: list[torch.Tensor]) -> None:
    """Stock's Bessel functions are off by up to 4e-7 even in float64, and its cos(n * acos(x)) misses the zeros."""
    ours, stock, exact = (each[0] for each in results)
    compare.assert_accurate(ours, stock, exact, floor=1e-6)


_RECURRENCES = ("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l")


@comparison(*(key for name in _RECURRENCES for key in pointwise_overloads(f"special_{name}")))
def _recurrence(call: AtenCall, *results: list[torch.Tensor]) -> None:
    """Near a zero, its terms cancel."""
    ours, stock, exact = (each[0] for each in results)
    compare.assert_accurate(ours, stock, exact, floor=1e-11, tolerance=8)


@comparison(*pointwise_overloads("special_airy_ai"))
def _airy(call: AtenCall, *results: list[torch.Tensor]) -> None:
    """Stock is off by up to 4e-6 in float64, so tests/ops/test_special.py has a better reference.

    Integers have none in float64. Far below 0, both results then carry the rounding of a large phase.
    """
    ours, stock, exact = (each[0] for each in results)
    if not (x := call.arguments[0]).is_floating_point():
        rounding = torch.finfo(torch.float32).eps * x.double().clamp(max=0).abs() ** 1.25
        ours = torch.where((ours - stock).abs() <= rounding, stock, ours)
    compare.assert_accurate(ours, stock, exact, floor=4e-6)


@comparison(*pointwise_overloads("igamma"), *pointwise_overloads("igammac"))
def _incomplete_gamma(call: AtenCall, *results: list[torch.Tensor]) -> None:
    """Stock is off by up to 1e-9. Where the logarithm of gamma(a) overflows, its GPU kernel gives NaN for the limit."""
    ours, stock, exact = (each[0] for each in results)
    overflows = (call.arguments[0].double() > 1e305) & stock.isnan() & ((ours == 0) | (ours == 1))
    compare.assert_accurate(ours.masked_fill(overflows, math.nan), stock, exact, floor=1e-9)


@comparison(*pointwise_overloads("special_zeta"))
def _zeta(call: AtenCall, *results: list[torch.Tensor]) -> None:
    """Where all terms underflow, stock may give 0 / 0. For a negative q, terms of opposite signs cancel."""
    ours, stock, exact = (each[0] for each in results)
    underflows = (ours == 0) & stock.isnan()
    stock, exact = stock.masked_fill(underflows, 0), exact.masked_fill(underflows.to(exact.device), 0)
    compare.assert_accurate(ours, stock, exact, floor=128 * torch.finfo(ours.dtype).eps, tolerance=8)
