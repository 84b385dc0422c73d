"""The pointwise halves of `LSTMCell` and `GRUCell`, which follow the two matmuls, and their backward passes.

    LSTM:  i, f, o = sigmoid(gates);  g = tanh(gate);  c' = f * c + i * g;  h' = o * tanh(c')
    GRU:   r, z = sigmoid(gates);  n = tanh(input_n + r * hidden_n);  h' = n + z * (h - n)

A program takes BLOCK elements of the [batch, hidden] state. The workspaces have stock's layout, so either backward
pass can follow either forward pass: (i, f, g, o) and (r, z, n, h, hidden_n), side by side in each row.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.engines.arguments import Integer, Pointer
from flag_gems.engines.layout import cdiv, index_type
from flag_gems.engines.maths import convert, libdevice, sigmoid_for
from flag_gems.engines.reduction import SUM, reduce
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

_OPTIONS: dict[str, Any] = dict(dtypes=FLOATS, opinfos=[])


class Rows(NamedTuple):
    """A [batch, parts * hidden] matrix. A bias has a row stride of 0."""

    data: Pointer
    row_stride: Integer
    stride: Integer


@triton.jit
def _elements(batch, hidden, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    row = index // hidden
    return row, index % hidden, hidden, row < batch


@triton.jit
def _load(rows, at, PART: tl.constexpr):
    row, column, hidden, inside = at
    value = tl.load(
        rows.data + (row * rows.row_stride + (column + PART * tl.cast(hidden, row.dtype)) * rows.stride), inside
    )
    return convert(value, tl.float64 if value.dtype == tl.float64 else tl.float32)


@triton.jit
def _biased(rows, bias, at, PART: tl.constexpr):
    value = _load(rows, at, PART)
    if bias is not None:
        value += _load(bias, at, PART)
    return value


@triton.jit
def _store(out, at, parts):
    """To a contiguous matrix."""
    row, column, hidden, inside = at
    for part in tl.static_range(len(parts)):
        tl.store(
            out + ((row * len(parts) + part) * hidden + column), convert(parts[part], out.dtype.element_ty), inside
        )


@triton.jit
def gems_lstm_cell(
    hy, cy, workspace, x, h, x_bias, h_bias, state, batch, hidden, BLOCK: tl.constexpr, INDEX: tl.constexpr
):  # fmt: skip
    dtype: tl.constexpr = hy.dtype.element_ty
    at = _elements(batch, hidden, BLOCK, INDEX)
    gates = ()
    for part in tl.static_range(4):
        gates = gates + (_biased(x, x_bias, at, part) + _biased(h, h_bias, at, part),)
    i, f, o = sigmoid_for(gates[0], dtype), sigmoid_for(gates[1], dtype), sigmoid_for(gates[3], dtype)
    g = libdevice.tanh(gates[2])
    c = f * _load(state, at, 0) + i * g
    _store(hy, at, (o * libdevice.tanh(c),))
    _store(cy, at, (c,))
    _store(workspace, at, (i, f, g, o))


@triton.jit
def gems_lstm_cell_backward(
    gates_grad, cx_grad, hy_grad, cy_grad, cx, cy, workspace, batch, hidden, BLOCK: tl.constexpr, INDEX: tl.constexpr
):  # fmt: skip
    at = _elements(batch, hidden, BLOCK, INDEX)
    i, f, g, o = _load(workspace, at, 0), _load(workspace, at, 1), _load(workspace, at, 2), _load(workspace, at, 3)
    squashed, dh = libdevice.tanh(_load(cy, at, 0)), tl.zeros_like(i)
    if hy_grad is not None:
        dh = _load(hy_grad, at, 0)
    dc = dh * o * (1 - squashed * squashed)
    if cy_grad is not None:
        dc += _load(cy_grad, at, 0)
    df = dc * _load(cx, at, 0) * (1 - f) * f
    _store(gates_grad, at, (dc * g * (1 - i) * i, df, dc * i * (1 - g * g), dh * squashed * (1 - o) * o))
    _store(cx_grad, at, (dc * f,))


@triton.jit
def gems_gru_cell(hy, workspace, x, h, x_bias, h_bias, state, batch, hidden, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    dtype: tl.constexpr = hy.dtype.element_ty
    at = _elements(batch, hidden, BLOCK, INDEX)
    r = sigmoid_for(_biased(x, x_bias, at, 0) + _biased(h, h_bias, at, 0), dtype)
    z = sigmoid_for(_biased(x, x_bias, at, 1) + _biased(h, h_bias, at, 1), dtype)
    hx, hidden_n = _load(state, at, 0), _biased(h, h_bias, at, 2)
    n = libdevice.tanh(_biased(x, x_bias, at, 2) + r * hidden_n)
    _store(hy, at, (n + z * (hx - n),))
    _store(workspace, at, (r, z, n, hx, hidden_n))


@triton.jit
def gems_gru_cell_backward(
    x_grad, h_grad, hx_grad, hy_grad, workspace, batch, hidden, BLOCK: tl.constexpr, INDEX: tl.constexpr
):  # fmt: skip
    at = _elements(batch, hidden, BLOCK, INDEX)
    dh, r, z, n = _load(hy_grad, at, 0), _load(workspace, at, 0), _load(workspace, at, 1), _load(workspace, at, 2)
    dz, dn = dh * (_load(workspace, at, 3) - n) * (1 - z) * z, dh * (1 - z) * (1 - n * n)
    dr = dn * _load(workspace, at, 4) * (1 - r) * r
    _store(x_grad, at, (dr, dz, dn))
    _store(h_grad, at, (dr, dz, dn * r))
    _store(hx_grad, at, (dh * z,))


def _launch(
    p: PlanBuilder, kernel: Any, state: TensorSpec, outs: dict[str, TensorSpec], /, **ins: TensorSpec | None
) -> None:
    given = [each for each in ins.values() if each]
    valid(all(each.dtype is state.dtype for each in given), "the dtypes differ")
    rows = {name: each and Rows(each, *(0, *each.strides)[-2:]) for name, each in ins.items()}
    # A small state is spread over all the SMs. A large one gets 16-byte accesses.
    default = dict(BLOCK=128 if state.numel < 1024 * p.hardware.sm_count else 512, num_warps=4)
    config = p.config("recurrent_cell", default, numel=state.numel, dtype=state.dtype)
    p.launch(
        kernel,
        cdiv(state.numel, config["BLOCK"]),
        batch=Opaque(state.shape[0]),
        hidden=state.shape[1],
        INDEX=index_type(*given, *outs.values()),
        **outs,
        **rows,
        **config,
    )


def _check_gates(
    parts: int, x: TensorSpec, h: TensorSpec, state: TensorSpec, x_bias: TensorSpec | None, h_bias: TensorSpec | None
) -> None:
    valid(x.ndim == state.ndim == 2 and x.shape == h.shape and x.numel == parts * state.numel, "the sizes do not match")
    supported(x.shape == (state.shape[0], parts * state.shape[1]), "gates and a state with different batch sizes")
    biases = [each.shape for each in (x_bias, h_bias) if each]
    valid(biases in ([], [x.shape[1:]] * 2), "one bias is missing, or has the wrong shape")


def _bias_grad(p: PlanBuilder, gates_grad: TensorSpec, has_bias: bool) -> TensorSpec | None:
    if not has_bias:
        return None
    out = p.output(gates_grad.shape[1:], gates_grad.dtype)
    with p.without_routing():
        reduce(p, SUM, (out,), (gates_grad,), (0,), label="sum", dtype=out.dtype)
    return out


@op("_thnn_fused_lstm_cell", **_OPTIONS)
def lstm_cell(
    p: PlanBuilder, x: TensorSpec, h: TensorSpec, cx: TensorSpec, x_bias: TensorSpec | None, h_bias: TensorSpec | None
) -> tuple[TensorSpec, ...]:
    _check_gates(4, x, h, cx, x_bias, h_bias)
    outs = dict(hy=p.output(cx.shape, x.dtype), cy=p.output(cx.shape, x.dtype), workspace=p.output(x.shape, x.dtype))
    _launch(p, gems_lstm_cell, outs["hy"], outs, x=x, h=h, x_bias=x_bias, h_bias=h_bias, state=cx)
    return tuple(outs.values())


@op("_thnn_fused_lstm_cell_backward_impl", checks_own_dtypes=True, **_OPTIONS)
def lstm_cell_backward(
    p: PlanBuilder, hy_grad: TensorSpec | None, cy_grad: TensorSpec | None, cx: TensorSpec, cy: TensorSpec,
    workspace: TensorSpec, has_bias: bool,
) -> tuple[TensorSpec | None, ...]:  # fmt: skip
    if hy_grad is None and cy_grad is None:
        return None, None, None
    valid(cx.ndim == 2 and cx.dtype in FLOATS, "the state has the wrong rank or dtype")
    valid(all(each.shape == cx.shape for each in (hy_grad, cy_grad, cy) if each), "the sizes do not match")
    valid(workspace.shape == (cx.shape[0], 4 * cx.shape[1]), "the workspace has the wrong shape")
    outs = dict(gates_grad=p.output(workspace.shape, cx.dtype), cx_grad=p.output(cx.shape, cx.dtype))
    _launch(p, gems_lstm_cell_backward, cx, outs, hy_grad=hy_grad, cy_grad=cy_grad, cx=cx, cy=cy, workspace=workspace)
    return *outs.values(), _bias_grad(p, outs["gates_grad"], has_bias)


@op("_thnn_fused_gru_cell", **_OPTIONS)
def gru_cell(
    p: PlanBuilder, x: TensorSpec, h: TensorSpec, hx: TensorSpec, x_bias: TensorSpec | None, h_bias: TensorSpec | None
) -> tuple[TensorSpec, ...]:
    _check_gates(3, x, h, hx, x_bias, h_bias)
    outs = dict(hy=p.output(hx.shape, x.dtype), workspace=p.output((hx.shape[0], 5 * hx.shape[1]), x.dtype))
    _launch(p, gems_gru_cell, outs["hy"], outs, x=x, h=h, x_bias=x_bias, h_bias=h_bias, state=hx)
    return tuple(outs.values())


@op("_thnn_fused_gru_cell_backward", **_OPTIONS)
def gru_cell_backward(
    p: PlanBuilder, hy_grad: TensorSpec, workspace: TensorSpec, has_bias: bool
) -> tuple[TensorSpec | None, ...]:
    valid(hy_grad.ndim == 2, "the gradient has the wrong rank")
    batch, hidden = hy_grad.shape
    valid(workspace.shape == (batch, 5 * hidden), "the workspace has the wrong shape")
    x_grad, h_grad = (p.output((batch, 3 * hidden), hy_grad.dtype) for _ in range(2))
    outs = dict(x_grad=x_grad, h_grad=h_grad, hx_grad=p.output(hy_grad.shape, hy_grad.dtype))
    _launch(p, gems_gru_cell_backward, hy_grad, outs, hy_grad=hy_grad, workspace=workspace)
    return *outs.values(), _bias_grad(p, x_grad, has_bias), _bias_grad(p, h_grad, has_bias)
