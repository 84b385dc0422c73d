"""The ops that were applied to lazy logits: replayed to give their values, or folded into the operands of a loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.fused.loss.chunks import Head

aten = torch.ops.aten
_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}  # the number's exponent


class Layout(NamedTuple):
    """A view of a contiguous tensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def view(self, base: Tensor) -> Tensor:
        return base.as_strided(self.shape, self.strides, self.offset)


class Step(NamedTuple):
    """An elementwise op on a view of the previous result. Its own result is contiguous."""

    layout: Layout
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def step_for(logits: Tensor, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """For the ops that models put between their output layer and their loss, and None for any other."""
    layout = Layout.of(logits)
    strides = [stride for size, stride in zip(layout.shape, layout.strides) if size > 1]
    order = kwargs.get("memory_format") or torch.preserve_format
    keeps_order = order == torch.preserve_format and strides == sorted(strides, reverse=True)
    if not (keeps_order or order == torch.contiguous_format) or not logits.ndim:
        return None
    if op is aten._to_copy.default:
        dtype, device = kwargs.get("dtype") or logits.dtype, kwargs.get("device") or logits.device
        is_exact = dtype is logits.dtype or (dtype is torch.float32 and logits.itemsize == 2)
        is_known = is_exact and (
            device == logits.device or (device.type == logits.device.type and device.index is not None)
        )
    elif op is aten.add.Tensor:  # a constant bias, such as BART's
        (bias,) = args
        is_known = type(bias) is Tensor and not (kwargs or bias.requires_grad) and 0 < bias.ndim <= logits.ndim
        is_known = is_known and bias.numel() == bias.shape[-1] == logits.shape[-1]
        is_known = is_known and (bias.dtype, bias.device) == (logits.dtype, logits.device)
        args = (bias.clone(),) if is_known else args
    elif op in _SCALINGS:
        is_known = type(args[0]) in (int, float) and math.isfinite(args[0]) and args[0] != 0
    else:
        is_known = op in (aten.tanh.default, aten.clone.default)
    return Step(layout, op, args, kwargs) if is_known else None


def replay(values: Tensor, steps: Sequence[Step]) -> Tensor:
    """What the model's own code would have made of the layer's result."""
    with torch.autocast(values.device.type, enabled=False):
        for layout, op, args, kwargs in steps:
            values = op(layout.view(values), *args, **kwargs).contiguous()
    return values


class Folded(NamedTuple):
    """Logits as the fused losses take them."""

    head: Head
    scale: float
    cap: float | None


def _select(head: Head, layout: Layout) -> Head | None:
    """The operands that give this view of the logits, if it has whole tokens and the first classes, classes last."""
    x, (*shape, classes), width = head.x, layout.shape, len(head.weight)
    strides = [stride if size > 1 else 0 for size, stride in zip(shape, layout.strides)]
    if layout.strides[-1] != 1 or classes > width or any(each % width for each in (*strides, layout.offset)):
        return None
    hidden = x.shape[1]
    strides, offset = [each // width * hidden for each in strides], layout.offset // width * hidden
    rows = x.as_strided((*shape, hidden), (*strides, 1), int(x.storage_offset()) + offset)
    if not (rows.is_contiguous() and rows.numel() == x.numel()):
        head = head._replace(x=rows.contiguous().view(-1, hidden))
    return head if classes == width else head.of_classes(slice(classes))


def fold(operands: Head, steps: Sequence[Step], layout: Layout) -> Folded | None:
    """The same logits as `outer * tanh(inner * linear(...))` or `inner * linear(...)`, if they have such a form."""
    inner, outer = 1.0, None
    for step in steps:
        head = _select(operands, step.layout)
        if head is None:
            return None
        operands = head
        if step.op in _SCALINGS:
            factor = step.args[0] ** _SCALINGS[step.op]
            inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
        elif step.op is aten.tanh.default:
            if outer is not None:
                return None
            outer = 1.0
        elif step.op is aten.add.Tensor:
            bias = step.args[0].flatten()
            if outer is not None or inner != 1 or (bias.dtype, bias.device) != (head.x.dtype, head.x.device):
                return None
            operands = head._replace(bias=bias if head.bias is None else head.bias + bias)
    head = _select(operands, layout)
    return head and (Folded(head, inner, None) if outer is None else Folded(head, inner * outer, abs(outer)))
