"""Convolutions."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, backward, call
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, comparison

EXPECTED_DECLINES["convolution"] = EXPECTED_DECLINES["convolution_backward"] = {"an empty tensor"}


@cases("convolution", "convolution_backward")
def layers(t: Tensors) -> Cases:
    def layer(function: Any, x: Any, weight: Any, biases: int = 0, last: bool = False, **options: Any) -> Any:
        layout = (torch.channels_last if len(x) == 4 else torch.channels_last_3d) if last else torch.contiguous_format
        tensors = [t(*shape).contiguous(memory_format=layout).requires_grad_() for shape in (x, weight)]
        run = functools.partial(function, *tensors, t(biases, grad=True) if biases else None, **options)
        return lambda: backward(run())

    yield layer(F.conv2d, (2, 4, 7, 6), (6, 2, 3, 2), 6, stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=2)
    yield layer(F.conv1d, (2, 3, 11), (4, 3, 3), stride=2, dilation=2)
    yield layer(F.conv_transpose2d, (1, 4, 3, 4), (4, 3, 3, 3), 3, stride=2, padding=1, output_padding=1)
    yield layer(F.conv2d, (2, 16, 13, 12), (24, 16, 3, 3), 24, last=True, padding=1)
    if t.dtype is torch.bfloat16:
        yield layer(F.conv2d, (2, 24, 15, 15), (72, 24, 3, 3), stride=2, padding=1)
        yield layer(F.conv2d, (2, 72, 9, 8), (80, 72, 1, 1), 80, last=True)
        yield layer(F.conv2d, (2, 72, 9, 8), (80, 72, 1, 1), 80)
    yield layer(
        F.conv3d, (2, 4, 4, 5, 6), (6, 2, 2, 3, 2), 6, stride=(2, 1, 2), padding=1, dilation=(1, 2, 1), groups=2
    )
    yield layer(F.conv_transpose3d, (1, 2, 2, 3, 2), (2, 3, 3, 2, 2), stride=(2, 1, 1), output_padding=(1, 0, 0))
    if t.dtype is torch.bfloat16:
        yield layer(F.conv3d, (1, 16, 4, 5, 6), (16, 16, 3, 3, 3), 16, last=not t.on_cpu, padding=1)
        yield layer(F.conv3d, (2, 16, 2, 3, 4), (8, 16, 1, 1, 1))
        yield layer(F.conv3d, (2, 3, 4, 4, 9), (8, 3, 2, 2, 4), 8, stride=(2, 2, 4))  # patches, and a column left over
        yield layer(F.conv2d, (2, 8, 4, 6), (16, 8, 2, 2), last=True, stride=2)
    # Depthwise, with several strips of rows and tiles of columns
    yield layer(F.conv2d, (1, 8, 14, 9), (8, 1, 3, 3), 8, last=True, padding=1, groups=8)
    yield layer(F.conv2d, (2, 3, 9, 12), (3, 1, 3, 2), stride=2, padding=(1, 3), groups=3)
    yield layer(F.conv1d, (3, 4, 21), (4, 1, 4), 4, dilation=3, padding=2, groups=4)
    if t.dtype is torch.bfloat16:
        yield layer(F.conv2d, (1, 4, 4, 7), (4, 1, 5, 5), 4, last=True, padding=2, groups=4)
        yield layer(F.conv2d, (1, 2, 9, 6), (2, 1, 2, 2), 2, dilation=(2, 1), stride=(1, 3), groups=2)
        yield layer(F.conv_transpose2d, (1, 2, 3, 4), (2, 1, 3, 3), 2, stride=2, output_padding=1, groups=2)
    yield call("convolution", t(1, 3, 2, 2), t(2, 3, 3, 3), None, [1], [0], [1], False, [0], 1)
    yield call("convolution", t(1, 3, 5), t(2, 2, 3), None, [1], [0], [1], False, [0], 1)


@comparison("convolution", "convolution_backward")
def _close_for_tf32(case: AtenCall, ours: list[Any], stock: list[Any], exact: list[Any]) -> None:
    """On a GPU, TF32 is allowed by default, and either side may or may not use it."""
    for a, b, c in zip(ours, stock, exact):
        tf32 = a.dtype is torch.float32 and not a.is_cpu
        share = 2**-9 if tf32 else 2**-48 if a.dtype is torch.float64 else 2**-20
        compare.assert_accurate(a, b, c, floor=share * c.abs().max().item())
