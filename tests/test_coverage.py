"""tools/coverage.py counts an overload only on evidence."""

import runpy
import types
from pathlib import Path

import pytest
import torch

from flag_gems.harness.calls import call
from flag_gems.runtime.declare import DECLARED

coverage = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "tools" / "coverage.py")))


def test_a_decomposition_into_our_kernels_counts():
    assert "rot90" not in DECLARED
    assert coverage.judge("rot90") == (True, "decomposes into flip")


def test_a_kernel_of_stock_does_not_count():
    assert not coverage.judge("_cholesky_solve_helper").covered


def test_a_decomposition_that_reaches_stock_does_not_count():
    verdict = coverage.judge("cholesky_solve")
    assert not verdict.covered and "_cholesky_solve_helper" in verdict.why


def test_a_declined_call_does_not_count(device):
    verdict = coverage.trace(call("rot90", torch.ones(2, 2, dtype=torch.complex64, device=device)))
    assert not verdict.covered and "flip" in verdict.why


@pytest.mark.parametrize("family, share", [("index", 0.92), ("factory-copy", 0.92), ("models", 0.99)])
def test_families_are_covered(family, share):
    keys = coverage.families()[family]
    missing = [key for key in keys if not coverage.judge(key).covered]
    assert len(missing) <= (1 - share) * len(keys), missing
