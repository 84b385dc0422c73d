"""Paths that small cases miss: programs that lag, and programs that time out waiting for the others."""

import pytest
import torch

from flag_gems.engines import lookback
from flag_gems.harness.calls import call
from flag_gems.ops.reduction import softmax
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.operands import Opaque
from flag_gems.runtime.planning.planner import Planning
from flag_gems.testing.conformance import check_call
from flag_gems.vendors.nvidia import driver as nvidia


def runs_correctly(each):
    outcome = check_call(each)
    return outcome.is_valid and outcome.decline is None


@pytest.fixture
def impatient(monkeypatch):
    prepare, prepared = lookback.prepare, []

    def without_lag(*arguments):
        _, exchange, words = prepare(*arguments)
        prepared.append(exchange)
        return exchange.value.total, Opaque(exchange.value._replace(lag=0, max_polls=0)), words

    monkeypatch.setattr(lookback, "prepare", without_lag)
    get_overrides().forget_plans()
    yield prepared
    get_overrides().forget_plans()


def test_a_program_works_out_the_sums_that_are_missing(impatient, device):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 3, 1501, device=device), torch.randn(3, device=device)
    sizes = (1, 3, 1501, 1)
    saved = torch.ops.aten.native_group_norm(x, weight, None, *sizes, 1e-5)[1:]
    calls = [
        call("_log_softmax", torch.randn(1, 16391, device=device).half(), 1, False),
        call("native_group_norm", x, weight, weight, *sizes, 1e-5),
        call("native_group_norm_backward", torch.randn_like(x), x, *saved, weight, *sizes, [True] * 3),
    ]
    for each in calls:
        impatient.clear()
        assert runs_correctly(each) and impatient


@pytest.mark.parametrize("length", [16391, 20480])
def test_softmax_that_lags(length, device, monkeypatch):
    monkeypatch.setattr(softmax, "_FEWEST_TO_LAG", 0)
    x = torch.randn(2, length, device=device).half()
    x[0, :5000] = -torch.inf
    for each in (call("_softmax", x, 1, False), call("_softmax_backward_data", x[1:], x[1:].softmax(1), 1, x.dtype)):
        assert runs_correctly(each)


@pytest.mark.interpreter
def test_programs_that_wait_for_each_other_fit_on_the_device(monkeypatch):
    """Otherwise the first wave would time out, and each of its programs would read the whole row."""
    prepare, waiting = lookback.prepare, []

    def noting(p, segments, parts, size, warps, lags=True):
        waiting.append(0 if lags else parts * warps / p.hardware.sm_count)
        return prepare(p, segments, parts, size, warps, lags)

    monkeypatch.setattr(lookback, "prepare", noting)
    driver = nvidia.make_compile_only_driver("sm_90")
    monkeypatch.setattr(PlanBuilder, "launch", lambda *_, **__: None)
    planning = Planning("_softmax", BackendState({"GEMS_VENDOR": "nvidia", "ARCH": "sm_90"}), driver, routes=False)
    for length in range(500_000, 5_000_000, 300_000):
        each = call("_softmax", torch.empty(length), 0, False)
        planning.plan_or_raise(describe(each.schema, each.arguments, "cuda", pretend=True))
    assert 0 < max(waiting) <= 16  # warps of 128 registers that an SM holds
