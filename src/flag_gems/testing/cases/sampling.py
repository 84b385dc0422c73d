"""The random ops. Where the vendor draws stock's numbers they must be equal; elsewhere, alike in distribution."""

from __future__ import annotations

import math

import torch

from flag_gems.engines.random import matches_stock
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.sampling.multinomial import RESTRIDED
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, comparison

EXPECTED_DECLINES["multinomial"] = {RESTRIDED}


def _assert_same_distribution(ours: torch.Tensor, stock: torch.Tensor) -> None:
    """Kolmogorov and Smirnov's test, at a level that chance exceeds less than once in a million."""
    if ours.numel():
        a, b = (each.double().flatten().nan_to_num().sort().values for each in (ours, stock))
        points = torch.cat([a, b])
        gap = (torch.searchsorted(a, points) - torch.searchsorted(b, points)).abs().max().item() / len(a)
        assert gap <= 4 / math.sqrt(len(a)), f"the distributions differ by {gap:.3f}"


def _assert_equal(ours: torch.Tensor, stock: torch.Tensor) -> None:
    wrong = (ours != stock) & ~(ours.isnan() & stock.isnan())
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} numbers are not stock's, from {wrong.nonzero()[0].tolist()} on: "
        f"{ours[wrong][:3].tolist()} for {stock[wrong][:3].tolist()}"
    )


@comparison(
    *("uniform_", "normal_", "log_normal_", "exponential_", "cauchy_", "geometric_"),
    *("bernoulli", "bernoulli.out", "bernoulli_.float", "bernoulli_.Tensor", "random_", "random_.to", "random_.from"),
    *(f"normal.{each}{form}" for each in ("Tensor_float", "float_Tensor", "Tensor_Tensor") for form in ("", "_out")),
)
def same_numbers(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    for a, b in zip(ours, stock):
        (_assert_equal if matches_stock() else _assert_same_distribution)(a, b)


@comparison("native_dropout")
def same_mask(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    x, rate, train = call.arguments
    if matches_stock() and not x.data_ptr() % 16:
        return same_numbers(call, ours, stock, exact)
    _assert_same_distribution(ours[1], stock[1])
    scale = 1 if train is False else 0 if rate == 1 else 1 / (1 - rate)
    torch.testing.assert_close(ours[0], (x.double() * ours[1] * scale).to(x.dtype))


def _sample(t: Tensors) -> torch.Tensor:
    """On a GPU, long enough to take stock's threads more than one round."""
    return t(3001 if t.on_cpu else 2400001)


@cases("uniform")
def uniforms(t: Tensors) -> Cases:
    for x in (t(66001), _sample(t), t(64, 48).t(), t(20, 30)[:, 3:20], t(), t(0, 3), t(1).expand(3)):
        yield call("uniform_", x)
    for bounds in ((-0.3, 0.7), (2.1, 7.7), (3.0, 3.0), (1.0, 0.0), (0.0, math.inf)):
        yield call("uniform_", t(2000), *bounds)
    yield call("uniform_", t(2000), generator=torch.Generator(t.device))


@cases("normal", "log_normal", "cauchy")
def located_and_scaled(t: Tensors) -> Cases:
    for key in ("normal_", "log_normal_", "cauchy_"):
        yield call(key, _sample(t), 0.3, 1.7)
        yield call(key, t(64, 48).t())
        yield call(key, t(8), 0.0, -1.0)


@cases("exponential", "geometric")
def waiting_times(t: Tensors) -> Cases:
    for key in ("exponential_", "geometric_"):
        yield call(key, _sample(t), 0.3)
        yield call(key, t(8), 0.0)


@cases("bernoulli")
def coins(t: Tensors) -> Cases:
    yield call("bernoulli_.float", _sample(t), 0.3)
    for chance in (0.0, 1.0, 1.5):
        yield call("bernoulli_.float", t(64, 48).t(), chance)
    chances = t.of(t.dtype if t.dtype.is_floating_point else torch.float32)(30, 99).sigmoid() ** 2
    yield call("bernoulli_.Tensor", t(99, 30).t(), chances.t().contiguous().t())
    yield call("bernoulli_.Tensor", t(30, 99), chances[0])
    if t.dtype.is_floating_point:
        yield from (call("bernoulli", chances), call("bernoulli", chances.t()))
        yield call("bernoulli", chances + 1).but(faults=True)


@cases("random")
def integers(t: Tensors) -> Cases:
    yield call("random_.to", _sample(t), 2)
    yield call("random_", t(2000))
    wide = [] if t.dtype.is_floating_point else [(0, 2**30), (-7, 2**40), (-(2**63), 2**63 - 1)]
    for bounds in ((-5, 90), (1, None), (3, 3), (-(2**63), None), *wide):
        yield call("random_.from", t(2000), *bounds)


@cases("dropout")
def masks(t: Tensors) -> Cases:
    n = 65600 if t.on_cpu else 2400000
    for x in (t(n), t(n // 4 + 4), t(n // 4 + 2), t(n // 2 + 1), t(64, 48).t(), t(33, 47).t(), t(20, 30)[:, 3:20]):
        yield call("native_dropout", x, 0.3, True)
    for x in (t.unaligned(2000), t(), *([] if t.on_cpu else [t(0, 3)])):  # an empty mask is not bool on the CPU
        yield call("native_dropout", x, 0.1, None)
    for rate, train in ((0.0, True), (1.0, True), (0.5, False)):
        yield call("native_dropout", t(2000), rate, train)


@cases("native_dropout_backward")
def masked_gradients(t: Tensors) -> Cases:
    for grad in (t(3001), t(9, 8).t(), t(1, 1).expand(4, 5), t(2, 4, 5, 3).permute(0, 3, 1, 2)):
        yield call("native_dropout_backward", grad, t.of(torch.bool)(*grad.shape), 1.25)


@cases("normal")
def normals_about_tensors(t: Tensors) -> Cases:
    mean, std = t(40, 50) * 3, t(40, 50).abs()
    yield call("normal.Tensor_float", mean, 0.7)
    yield call("normal.float_Tensor", 2.3, std)
    yield call("normal.Tensor_Tensor", mean, std[0])
    yield call("normal.float_Tensor", 0.0, -std).but(faults=True)


@comparison("rrelu_with_noise", "rrelu_with_noise_", "rrelu_with_noise.out")
def same_slopes(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    x, training = call.arguments[0], call.arguments[4]
    if not training:
        return torch.testing.assert_close(ours[0], stock[0])
    torch.testing.assert_close(ours[0], x * ours[1])
    if matches_stock() and call.arguments[1].is_contiguous():  # stock leaves any other noise unwritten
        same_numbers(call, ours, stock, exact)
    else:
        _assert_same_distribution(ours[0], stock[0])


@cases("rrelu_with_noise")
def slopes(t: Tensors) -> Cases:
    for training in (True, False):
        yield call("rrelu_with_noise", t(40, 50), t(40, 50), 0.1, 0.4, training)


@comparison("multinomial", "multinomial.out")
def same_choices(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    weights, samples, replacement = call.arguments[:3]
    assert weights.gather(-1, ours[0][..., :1]).all(), "a category of weight zero was chosen"
    assert replacement or ours[0].sort().values.diff().all(), "a category was chosen twice"
    if matches_stock() and (samples == 1 or not replacement):
        _assert_equal(ours[0].sort().values, stock[0].sort().values)  # half types have ties, whose order is open
    else:
        _assert_same_distribution(ours[0], stock[0])


@cases("multinomial")
def choices(t: Tensors) -> Cases:
    weights = torch.tensor([5, 0, 1, 0.25, 2, 0, 9], dtype=t.dtype, device=t.device)
    yield call("multinomial", weights.repeat(900, 1), 1)
    yield call("multinomial", weights.repeat(300, 1), 3)
    yield call("multinomial", weights, 3000, True)
    yield call("multinomial", t(2, 5001).abs(), 1)
    yield call("multinomial", weights, 8)
    for bad in (weights - 1, weights * 0):
        yield from (call("multinomial", bad, samples, True).but(faults=True) for samples in (1, 2))


@comparison("randperm.generator_out")
def is_permutation(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    _assert_equal(ours[0].sort().values, stock[0].sort().values)
    _assert_same_distribution(ours[0][::2], stock[0][::2])
    _assert_same_distribution(ours[0].double().diff(), stock[0].double().diff())


@cases("randperm")
def permutations(t: Tensors) -> Cases:
    for n in (0, 1, 100, *([4500] if t.dtype is torch.int64 else []), -1):
        yield call("randperm.generator_out", n, generator=None, out=t(0))


@comparison("poisson")
def same_counts(call: AtenCall, ours: list[torch.Tensor], stock: list[torch.Tensor], exact: object) -> None:
    _assert_same_distribution(ours[0], stock[0])


@cases("poisson")
def counts(t: Tensors) -> Cases:
    for rate in (0.0, 0.3, 9.0, 12.0, 3000.0):
        yield call("poisson", torch.full((3000,), rate, dtype=t.dtype, device=t.device))
