"""The suite `random`."""

import torch

from flag_gems.benchmark import random_calls
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.table import losses


def labels(seed):
    return [each.label for kind in random_calls.kinds(seed) for each in kind.cases_on("cpu", torch.bfloat16)]


def test_a_seed_fixes_the_calls():
    assert labels(1) == labels(1) and len(labels(1)) > 500
    assert sum(a == b for a, b in zip(labels(1), labels(2))) < 5


def test_only_losses_of_the_default_policy_beyond_2_microseconds_count():
    def result(name, ours, stock, variant="default"):
        return Result("kernel", "random", name, variant=variant, seconds=ours * 1e-6, stock_seconds=stock * 1e-6)

    results = [result("tiny", 3, 1.5), result("lost", 10, 7), result("near", 105, 100), result("won", 10, 20)]
    _, count, *listed = losses([*results, result("routed", 30, 10, "triton")])
    assert "1 (25.0%) are under 0.9x, and the worst is 0.70x" in count
    assert len(listed) == 1 and "lost" in listed[0]
