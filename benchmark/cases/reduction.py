"""Reductions and softmax: about 100 MB an operand in the `memory` suite, 1 to 10 MB in `mid`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flag_gems.benchmark.case import Make, kind_by_shapes
from flag_gems.harness.tensors import Tensors

ROWS = [(12800, 4096), (66000, 768), (10007, 5001)]
COLUMNS = [(12800, 4096), (66000, 768), (1021, 50257)]
VOCABULARIES = [(400, 128256), (1600, 32000), (1021, 50257)]
MID = [(2048, 768), (513, 4096)]
MID_VOCABULARIES = [(8, 128256), (64, 50257)]


kind_by_shapes("sum, all", torch.sum, memory=[(12800, 4096), (1021, 50257)], mid=MID)
kind_by_shapes("sum, last dim", lambda x: x.sum(-1), memory=ROWS, mid=MID)
kind_by_shapes("sum, first dim", lambda x: x.sum(0), memory=COLUMNS, mid=MID)
kind_by_shapes("var_mean, last dim", lambda x: torch.var_mean(x, -1), memory=ROWS, mid=MID)
kind_by_shapes("argmax over a vocabulary", lambda x: x.argmax(-1), memory=VOCABULARIES, mid=MID_VOCABULARIES)


def _gradient_and_result(forward: Callable[..., torch.Tensor]) -> Make:
    return lambda t, *shape: (t(*shape), forward(t(*shape), -1))


def _backward(key: Any) -> Callable[..., Any]:
    return lambda grad, y: key(grad, y, -1, grad.dtype)


_softmax_backward = _backward(torch.ops.aten._softmax_backward_data)
_log_softmax_backward = _backward(torch.ops.aten._log_softmax_backward_data)
_softmax_operands, _log_softmax_operands = map(_gradient_and_result, (torch.softmax, torch.log_softmax))

kind_by_shapes("softmax", lambda x: x.softmax(-1), memory=ROWS, mid=MID)
kind_by_shapes("log_softmax over a vocabulary", lambda x: x.log_softmax(-1), memory=VOCABULARIES, mid=MID_VOCABULARIES)
kind_by_shapes("softmax backward", _softmax_backward, _softmax_operands, memory=ROWS, mid=MID)

_LOGITS = [(2048, 128256)]
kind_by_shapes("log_softmax (fp32)", lambda x: x.log_softmax(-1), dtype=torch.float32, other=_LOGITS)
kind_by_shapes(
    "log_softmax backward (fp32)", _log_softmax_backward, _log_softmax_operands, torch.float32, other=_LOGITS
)
kind_by_shapes("softmax, dim 1", lambda x: x.softmax(1), other=[(16, 21, 256, 512)])
kind_by_shapes("sum, odd columns", lambda x: x.sum(0), other=[(10007, 5001), (100000, 515), (200, 250001)])
kind_by_shapes("mean, last dim (fp32)", lambda x: x.mean(-1), dtype=torch.float32, other=[(8192, 2048), (1, 2048)])


def _experts(t: Tensors, count: int) -> tuple[torch.Tensor]:
    return (t.indices(128, count).to(t.dtype),)


_MATRIX = [(12800, 4096)]
kind_by_shapes("vector norm, order 3", lambda x: torch.linalg.vector_norm(x, 3, -1), other=_MATRIX)
kind_by_shapes("argmax, all elements, transposed", lambda x: x.t().argmax(), other=_MATRIX)
kind_by_shapes("histc (int32)", lambda x: x.histc(128, 0, 127), _experts, torch.int32, other=[(65536,), (25000000,)])
kind_by_shapes("histc, many bins (fp32)", lambda x: x.histc(2048, -4, 4), dtype=torch.float32, other=[(25000000,)])
kind_by_shapes("bincount (int64)", torch.bincount, _experts, torch.int64, other=[(12500000,), (8192,)])
