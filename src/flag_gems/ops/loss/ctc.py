"""`ctc_loss` and its backward.

Aten passes the lengths as lists, which differ from batch to batch. So these ops are composed: they copy the lists to
the device, as stock does, and one plan serves all batches of a shape.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import cdiv
from flag_gems.ops.loss.ctc_kernels import Batch, gems_ctc_gradient, gems_ctc_recursion
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import INDICES
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Lengths = Sequence[int] | torch.Tensor

_DTYPES = (torch.float32, torch.float64)
_BLOCKS = (32, 128, 256, 512, 1024, 4096)  # a block holds one more than the labels of the longest target
_OPTIONS: dict[str, Any] = dict(
    dtypes=_DTYPES, opinfos=["nn.functional.ctc_loss"], declines="targets of 4,096 labels or more", composed=True
)


def _batch(
    p: PlanBuilder, log_probs: TensorSpec, targets: TensorSpec, lengths: TensorSpec, states: int, blank: int
) -> Opaque:
    valid(log_probs.ndim == 3 and lengths.shape == (3 * log_probs.shape[1],), "the lengths do not match the batch")
    (frames, samples, classes), (frame_stride, sample_stride, class_stride) = log_probs.shape, log_probs.strides
    target_stride, label_stride = (0, *targets.strides)[-2:]
    of_log_probs = log_probs, frame_stride, sample_stride, class_stride
    of_targets = targets, target_stride, label_stride, elementwise.contiguous(p, lengths)
    return Opaque(Batch(*of_log_probs, *of_targets, frames, samples, classes, states, blank))


def _block(states: int) -> int:
    return next(each for each in _BLOCKS if states // 2 < each)


def _recursion(p: PlanBuilder, table: TensorSpec, losses: TensorSpec, batch: Opaque, is_beta: bool) -> None:
    samples, block = table.shape[0], _block(table.shape[2])
    default = dict(AHEAD=4 if block <= 1024 else 1, num_warps=min(cdiv(block, p.hardware.warp_size), 16))
    config = p.config("ctc_recursion", default, block=block, samples=samples, dtype=table.dtype)
    p.launch(
        gems_ctc_recursion,
        samples,
        table=table,
        losses=Opaque(losses),
        batch=batch,
        is_beta=Opaque(int(is_beta)),
        BLOCK=block,
        **config,
    )


@op(
    "flag_gems::_ctc_alpha(Tensor log_probs, Tensor targets, Tensor lengths, int states, int blank)"
    " -> (Tensor, Tensor)",
    name="ctc_loss",
    dtypes=_DTYPES,
    opinfos=[],
)
def ctc_alpha(
    p: PlanBuilder, log_probs: TensorSpec, targets: TensorSpec, lengths: TensorSpec, states: int, blank: int
) -> tuple[TensorSpec, TensorSpec]:
    frames, samples, _ = log_probs.shape
    losses, alpha = p.output((samples,), log_probs.dtype), p.output((samples, frames, states), log_probs.dtype)
    _recursion(p, alpha, losses, _batch(p, log_probs, targets, lengths, states, blank), is_beta=False)
    return losses, alpha


@op(
    "flag_gems::_ctc_gradient(Tensor grad, Tensor log_probs, Tensor targets, Tensor lengths, Tensor losses,"
    " Tensor alpha, int blank, bool zero_infinity) -> Tensor",
    name="ctc_loss_backward",
    dtypes=_DTYPES,
    opinfos=[],
)
def ctc_gradient(
    p: PlanBuilder, grad: TensorSpec, log_probs: TensorSpec, targets: TensorSpec, lengths: TensorSpec,
    losses: TensorSpec, alpha: TensorSpec, blank: int, zero_infinity: bool,
) -> TensorSpec:  # fmt: skip
    frames, samples, classes = log_probs.shape
    out, beta = p.output(log_probs.shape, log_probs.dtype), p.empty(alpha.shape, alpha.dtype)
    batch, block = _batch(p, log_probs, targets, lengths, alpha.shape[2], blank), _block(alpha.shape[2])
    _recursion(p, beta, losses, batch, is_beta=True)
    columns = 32 if classes <= 32 else 128 if classes <= 512 else 1024
    rows = max(1024 // max(columns, block), 1)
    p.launch(
        gems_ctc_gradient,
        cdiv(frames, rows) * samples,
        out=out,
        grad=Opaque(grad),
        grad_stride=Opaque(grad.strides[0]),
        losses=Opaque(elementwise.contiguous(p, losses)),
        alpha=elementwise.contiguous(p, alpha),
        beta=beta,
        batch=batch,
        zeroes_infinity=Opaque(int(zero_infinity)),
        LABELS=block,
        FRAMES=rows,
        CLASSES=columns,
    )
    return out


def _checked_lengths(
    log_probs: torch.Tensor, targets: torch.Tensor, input_lengths: Lengths, target_lengths: Lengths, blank: int
) -> tuple[torch.Tensor, int]:
    """`Batch.lengths`, and the number of states of the longest target."""
    valid(
        log_probs.ndim == 3 and log_probs.numel() and log_probs.dtype in _DTYPES,
        "log_probs has the wrong shape or dtype",
    )
    valid(targets.ndim in (1, 2) and targets.dtype in INDICES, "targets has the wrong rank or dtype")
    valid(targets.device == log_probs.device, "targets is on another device")
    frames, samples, classes = log_probs.shape
    valid(0 <= blank < classes, "blank is out of range")
    inputs, labels = _as_list(input_lengths), _as_list(target_lengths)
    valid(len(inputs) == len(labels) == samples, "the lengths do not match the batch")
    valid(min(inputs) >= 0 and max(inputs) <= frames and min(labels) >= 0, "a length is out of range")
    if targets.ndim == 1:
        starts = list(itertools.accumulate(labels[:-1], initial=0))
        valid(sum(labels) == len(targets), "the lengths do not add up to the targets'")
    else:
        starts = [0] * samples
        valid(len(targets) == samples and max(labels) <= targets.shape[1], "targets is too small")
    supported(max(labels) < _BLOCKS[-1], "targets of 4,096 labels or more")
    lengths = torch.frombuffer(array.array("q", [*inputs, *labels, *starts]), dtype=torch.int64)
    return lengths.to(log_probs.device, non_blocking=True), 2 * max(labels) + 1


def _as_list(lengths: Lengths) -> Sequence[int]:
    if not isinstance(lengths, torch.Tensor):
        return lengths
    valid(not lengths.is_floating_point() and lengths.dtype is not torch.bool, "the lengths are not integers")
    return lengths.reshape(-1).tolist()


@op("_ctc_loss", "_ctc_loss.Tensor", **_OPTIONS)
def ctc_loss(
    log_probs: torch.Tensor, targets: torch.Tensor, input_lengths: Lengths, target_lengths: Lengths, blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """The caller zeroes the infinite losses."""
    lengths, states = _checked_lengths(log_probs, targets, input_lengths, target_lengths, blank)
    return torch.ops.flag_gems._ctc_alpha.default(log_probs, targets, lengths, states, blank)


@op("_ctc_loss_backward", "_ctc_loss_backward.Tensor", **_OPTIONS)
def ctc_loss_backward(
    grad: torch.Tensor, log_probs: torch.Tensor, targets: torch.Tensor, input_lengths: Lengths, target_lengths: Lengths,
    losses: torch.Tensor, alpha: torch.Tensor, blank: int, zero_infinity: bool = False,
) -> torch.Tensor:  # fmt: skip
    is_atomic = get_backend_state().driver.stock.has_gpu_limits
    valid(not (is_atomic and torch.are_deterministic_algorithms_enabled()), "stock has no deterministic kernel")
    lengths, states = _checked_lengths(log_probs, targets, input_lengths, target_lengths, blank)
    frames, samples, _ = log_probs.shape
    valid(grad.shape == losses.shape == (samples,), "the gradient or the losses have the wrong shape")
    valid(alpha.ndim == 3 and alpha.shape[:2] == (samples, frames) and alpha.shape[2] >= states, "alpha is too small")
    valid(grad.dtype is losses.dtype is alpha.dtype is log_probs.dtype, "the dtypes differ")
    supported(alpha.shape[2] < 2 * _BLOCKS[-1], "targets of 4,096 labels or more")
    return torch.ops.flag_gems._ctc_gradient.default(
        grad, log_probs, targets, lengths, losses, alpha, blank, zero_infinity
    )
