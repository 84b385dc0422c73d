"""The LSTM and GRU cells. Stock has no CPU kernels for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.testing.hooks import Cases, cases, comparison, reference

_LSTM, _LSTM_BACKWARD = "_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"
_GRU, _GRU_BACKWARD = "_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"


@cases("lstm_cell", "lstm_cell_backward", "gru_cell", "gru_cell_backward")
def steps(t: Tensors) -> Cases:
    for batch, hidden, has_bias in ((5, 37, True), (70, 64, False), (0, 8, True)):
        state, grad = t(batch, hidden), t(hidden, batch).t() if has_bias else t(1).expand(batch, hidden)
        for key, parts in ((_LSTM, 4), (_GRU, 3)):
            biases = [t(parts * hidden) if has_bias else None for _ in range(2)]
            yield call(key, t(batch, parts * hidden), t(batch, parts * hidden), state, *biases)
        gates = t(batch, 5 * hidden).sigmoid()
        yield call(_GRU_BACKWARD, grad, gates, has_bias)
        for grads in ((grad, t(batch, hidden)), (grad, None), (None, grad))[: 3 if has_bias else 1]:
            yield call(_LSTM_BACKWARD, *grads, state, t(batch, hidden), gates[:, hidden:].contiguous(), has_bias)
    extremes = t(1).new_tensor([-1e4, -90, 0, 90, 1e4, torch.inf, -torch.inf, torch.nan])[:, None]
    yield call(_LSTM, extremes.repeat(1, 8), t(8, 8), t(8, 2), None, None)
    yield call(_GRU, extremes.repeat(1, 6), t(8, 6), t(8, 2), None, None)
    yield call(_LSTM, t(2, 8), t(2, 8), t(2, 3), None, None)
    yield call(_GRU, t(2, 9), t(2, 6), t(2, 3), None, None)
    yield call(_LSTM_BACKWARD, t(2, 3), None, t(2, 3), t(2, 3), t(2, 8), False)
    yield call(_GRU_BACKWARD, t(2, 3), t(2, 10), False)


def _wide(*tensors: Tensor | None) -> list[Any]:
    """In the type that stock computes in. A missing tensor is 0."""
    if not all(each.is_floating_point() for each in tensors if each is not None):
        raise TypeError("not a float")
    return [0 if each is None else each.to(compute_type(each.dtype)) for each in tensors]


def _rounded(like: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
    return tuple(each.to(like.dtype) for each in results)


def _column_sums(has_bias: bool, *grads: Tensor) -> list[Tensor | None]:
    return [each.sum(0) if has_bias else None for each in grads]


@reference(_LSTM)
def _lstm(*inputs: Any) -> tuple[Tensor, ...]:
    x, h, cx, x_bias, h_bias = _wide(*inputs)
    i, f, g, o = (x + h + x_bias + h_bias).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return _rounded(inputs[0], o * cy.tanh(), cy, torch.cat([i, f, g, o], 1))


@reference(_LSTM_BACKWARD)
def _lstm_backward(*inputs: Any) -> tuple[Tensor | None, ...]:
    dh, dc, cx, cy, workspace = _wide(*inputs[:-1])
    i, f, g, o = workspace.chunk(4, 1)
    dc = dc + dh * o * (1 - cy.tanh() ** 2)
    gates = [dc * g * i * (1 - i), dc * cx * f * (1 - f), dc * i * (1 - g * g), dh * cy.tanh() * o * (1 - o)]
    grads = _rounded(inputs[2], torch.cat(gates, 1), dc * f)
    return *grads, *_column_sums(inputs[-1], grads[0])


@reference(_GRU)
def _gru(*inputs: Any) -> tuple[Tensor, ...]:
    x, h, hx, x_bias, h_bias = _wide(*inputs)
    (x_r, x_z, x_n), (h_r, h_z, h_n) = (x + x_bias).chunk(3, 1), (h + h_bias).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return _rounded(inputs[0], n + z * (hx - n), torch.cat([r, z, n, hx, h_n], 1))


@reference(_GRU_BACKWARD)
def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    dh, saved = _wide(grad, workspace)
    r, z, n, hx, h_n = saved.chunk(5, 1)
    dz, dn = dh * (hx - n) * z * (1 - z), dh * (1 - z) * (1 - n * n)
    dr = dn * h_n * r * (1 - r)
    grads = _rounded(grad, torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1), dh * z)
    return *grads, *_column_sums(has_bias, *grads[:2])


@comparison(_LSTM, _LSTM_BACKWARD, _GRU, _GRU_BACKWARD)
def _close_for_terms_near_one(case: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """Small results are differences of such terms, as in 1 - tanh(c) ** 2."""
    for a, b, c in zip(ours, stock, exact):
        compare.assert_accurate(a, b, c, floor=4 * torch.finfo(compute_type(a.dtype)).eps)
