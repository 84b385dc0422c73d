"""Taking turns, on a simulated device."""

import itertools
import math

import pytest
import torch

from flag_gems.accuracy import in_norm
from flag_gems.benchmark.timing import Contender, Effort, take_turns


def play(costs, clock, effort=Effort()):  # noqa: B008
    """Each sample is a contender's cost times the clock's next value. Returns the timings and the order."""
    order = []

    def method(run):
        def sample():
            order.append(run())
            return costs[order[-1]] * next(clock), 0.5

        return sample

    return take_turns({name: Contender(lambda name=name: name) for name in costs}, method, effort), "".join(order)


def test_rounds_are_mirrored_and_steady_samples_get_no_more():
    timings, order = play(dict(a=2, b=1, c=4), itertools.repeat(1))
    assert order == "abc" "cba" "bca" "acb"  # fmt: skip
    assert [each.seconds for each in timings.values()] == pytest.approx([2, 1, 4])
    assert timings["c"][1:] == (0.5, 0, 4)


@pytest.mark.parametrize("step", range(1, 12))
def test_equals_read_equal_whenever_the_device_throttles(step):
    clock = itertools.chain([1.0] * step, itertools.repeat(1.12))
    timings, _ = play(dict(a=1, b=1, c=1), clock)
    assert [timings[name].seconds / timings["a"].seconds for name in "bc"] == pytest.approx([1, 1], abs=0.005)


def test_steady_drift_cancels():
    timings, _ = play(dict(a=1, b=1), (1.03**i for i in itertools.count()), Effort(patience=0))
    assert timings["b"].seconds == pytest.approx(timings["a"].seconds)


def test_noise_adds_rounds_where_it_could_decide():
    def rounds(cost, effort=Effort(patience=60)):  # noqa: B008
        return play(dict(a=1, b=cost), itertools.cycle([1, 1.03, 0.98, 1.01, 0.97]), effort)[0]["b"].rounds

    assert 4 < rounds(1) <= 24 and rounds(1) % 2 == 0
    assert rounds(3) == rounds(1, Effort(patience=0)) == 4


def test_a_duration_is_measured_in_whole_pairs_of_rounds():
    rounds = play(dict(a=1, b=1), itertools.repeat(1), Effort(duration=1e-3))[0]["a"].rounds
    assert rounds > 4 and rounds % 2 == 0


def test_one_stray_nan_is_an_error():
    stock = torch.ones(100_000)
    ours = stock.index_fill(0, torch.tensor(7), math.nan)
    assert in_norm.error_in_norm(ours, stock) > in_norm.TOLERANCE
    assert in_norm.error_in_norm(ours, ours) == 0
