"""Vector norms and distances."""

from __future__ import annotations

import math

import torch

from flag_gems.harness.calls import call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.reduction.sums import main_layouts, with_special_values
from flag_gems.testing.hooks import Cases, cases

_ORDERS = (2, 1, math.inf, 0, 0.5, 3)


@cases("linalg_vector_norm", "norm", "renorm")
def norms(t: Tensors) -> Cases:
    for x, dim in main_layouts(t):
        yield call("linalg_vector_norm", x, 2, [dim])
    for order in (*_ORDERS, -math.inf, -1.5):
        for x in (t(4, 9), t(3, 0)):
            yield call("linalg_vector_norm", x, order, [1])
            yield call("norm.ScalarOpt_dim", x, order, [1], True)
        yield call("renorm", t(4, 3, 5).transpose(0, 2), order, 1, 3.5)
    yield call("linalg_vector_norm", with_special_values(t), math.inf, [1])
    yield call("linalg_vector_norm", t.special()[:, None], 2, [1])
    yield call("linalg_vector_norm", t(9), dtype=torch.float32)
    yield call("norm.Scalar", t(4, 5))
    yield call("norm.ScalarOpt_dtype", t(4, 5), None, dtype=torch.float64)
    yield call("renorm", t(3, 3001), 2, 0, 54.8)


@cases("cdist", "cdist_backward", "pdist", "pdist_backward")
def distances(t: Tensors) -> Cases:
    for rows, width, order in (*((5, 3, each) for each in _ORDERS), (23, 24, 2), (1, 3, 2), (3, 0, 2)):
        a, b = t(2, rows, width), t(width, rows).t()
        b[0] = a[0, 0]
        between = call("_cdist_forward", a, b, order, 2)
        yield between
        yield call("_cdist_backward", t(2, rows, rows), a, b, order, between()).but(tolerance=4)
        within = call("_pdist_forward", a[0], order)
        yield within
        yield call("_pdist_backward", t(rows * (rows - 1) // 2), a[0], order, within()).but(tolerance=4)
    if not t.on_cpu:  # in two bands
        x = t(2100, 3)
        yield call("_pdist_forward", x, 2)
        yield call("_pdist_backward", t(2100 * 2099 // 2), x, 2, torch.pdist(x)).but(tolerance=4)
