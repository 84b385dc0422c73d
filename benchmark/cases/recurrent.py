"""The pointwise halves of the LSTM and GRU cells, at (batch, hidden)."""

from __future__ import annotations

from functools import partial

import torch

from flag_gems.benchmark.case import kind_by_shapes
from flag_gems.harness.tensors import Tensors

aten = torch.ops.aten
_SHAPES = {"model-ops": [(1, 512), (64, 650), (4096, 1024)]}


def _gates(parts: int, t: Tensors, batch: int, hidden: int) -> tuple[torch.Tensor, ...]:
    width = parts * hidden
    return t(batch, width), t(batch, width), t(batch, hidden), t(width), t(width)


def _saved(states: int, parts: int, t: Tensors, batch: int, hidden: int) -> tuple[torch.Tensor | bool, ...]:
    return *[t(batch, hidden) for _ in range(states)], t(batch, parts * hidden).sigmoid(), True


for _name, _run, _make in (
    ("lstm_cell", aten._thnn_fused_lstm_cell, partial(_gates, 4)),
    ("lstm_cell backward", aten._thnn_fused_lstm_cell_backward_impl, partial(_saved, 4, 4)),
    ("gru_cell", aten._thnn_fused_gru_cell, partial(_gates, 3)),
    ("gru_cell backward", aten._thnn_fused_gru_cell_backward, partial(_saved, 1, 5)),
):
    kind_by_shapes(_name, _run, _make, None, None, **_SHAPES)
