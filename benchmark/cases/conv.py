"""Convolutions beside cuDNN: ResNet-50's at a batch of 64, depthwise ones, and 3-d ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

Shape = tuple[int, ...]

BATCH = 64
# (the input's side, channels in, channels out, the filter's side, stride)
LAYERS = [
    (224, 3, 64, 7, 2),
    (56, 64, 64, 3, 1),
    (56, 64, 256, 1, 1),
    (56, 128, 128, 3, 2),
    (14, 256, 256, 3, 1),
    (14, 1024, 256, 1, 1),
    (7, 512, 512, 3, 1),
]
# (the input's shape, the filter's side, stride, channels last)
DEPTHWISE = [
    ((128, 96, 56, 56), 7, 1, True),  # ConvNeXt-T
    ((128, 192, 28, 28), 7, 1, True),
    ((128, 384, 14, 14), 7, 1, True),
    ((128, 768, 7, 7), 7, 1, True),
    ((64, 144, 56, 56), 3, 1, True),  # MobileNetV2
    ((64, 96, 112, 112), 3, 2, True),
    ((64, 672, 14, 14), 5, 1, True),  # EfficientNet-B0
    ((64, 96, 56, 56), 7, 1, False),
    ((64, 144, 56, 56), 3, 1, False),
    ((64, 96, 112, 112), 3, 2, False),
    ((64, 672, 14, 14), 5, 1, False),
    ((32, 512, 400), 31, 1, False),  # Conformer
    ((4, 4096, 2048), 4, 1, False),  # Mamba
]
# (the input's shape, channels out, the filter's shape, stride, channels last)
VOLUMES = [
    ((2, 32, 64, 64, 64), 32, (3, 3, 3), (1, 1, 1), True),  # 3D U-Net
    ((1, 128, 9, 128, 128), 128, (3, 3, 3), (1, 1, 1), False),  # a video VAE
    ((8, 3, 16, 224, 224), 768, (2, 16, 16), (2, 16, 16), False),  # VideoMAE's patches
    ((4096, 3, 2, 14, 14), 1280, (2, 14, 14), (2, 14, 14), False),  # Qwen2-VL's
]


def _case(
    t: Tensors, x: Shape, weight: Shape, stride: Shape, channels_last: bool, backward: bool, has_bias: bool = False
) -> Case:
    rank, taps, groups = len(stride), weight[2:], x[1] // weight[1]
    padding = [0] * rank if taps == stride else [each // 2 for each in taps]
    steps = (stride, padding, [1] * rank, False, [0] * rank, groups)
    sides = [(size + 2 * pad - side) // step + 1 for size, pad, side, step in zip(x[2:], padding, taps, stride)]
    result = (x[0], weight[0], *sides)
    wanted = [x[1] > 3, True, has_bias]

    def make() -> list[Any]:
        first, second = t(*x), t(*weight)
        tensors = [t(*result), first, second] if backward else [first, second]
        if channels_last:
            tensors = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in tensors]
        return [*tensors, None if not has_bias else weight[:1] if backward else t(weight[0])]

    def run(*tensors: Any) -> object:
        if backward:
            return torch.ops.aten.convolution_backward(*tensors, *steps, wanted)
        return torch.ops.aten.convolution(*tensors, *steps)

    sizes, window = (" x ".join(map(str, each)) for each in (x, taps))
    label = f"{sizes} to {weight[0]}, {window} / {stride[-1]}" + ", channels last" * channels_last
    flops = 2.0 * math.prod(result) * math.prod(weight[1:])
    return Case(label, make, run, flops=flops * (sum(wanted[:2]) if backward else 1))


def _layer(t: Tensors, layer: Shape, channels_last: bool, backward: bool) -> Case:
    side, inputs, outputs, taps, stride = layer
    x, weight = (BATCH, inputs, side, side), (outputs, inputs, taps, taps)
    label = f"{side} x {side}, {inputs} to {outputs}, {taps} x {taps} / {stride}, {'NHWC' if channels_last else 'NCHW'}"
    return replace(_case(t, x, weight, (stride, stride), channels_last, backward), label=label)


@kind("conv2d", "conv")
def forward(t: Tensors) -> Iterator[Case]:
    yield from (_layer(t, layer, True, False) for layer in LAYERS)
    yield from (_layer(t, layer, False, False) for layer in LAYERS[1:3])


@kind("conv2d backward", "conv")
def backward(t: Tensors) -> Iterator[Case]:
    yield from (_layer(t, layer, True, True) for layer in LAYERS[1:5])
    yield _layer(t, LAYERS[4], False, True)


def _depthwise(backward: bool, t: Tensors) -> Iterator[Case]:
    for x, side, stride, channels_last in DEPTHWISE:
        rank = len(x) - 2
        yield _case(t, x, (x[1], 1, *[side] * rank), (stride,) * rank, channels_last, backward, has_bias=True)


def _volumes(backward: bool, t: Tensors) -> Iterator[Case]:
    for x, outputs, taps, stride, channels_last in VOLUMES:
        yield _case(t, x, (outputs, x[1], *taps), stride, channels_last, backward)


for _backward, _suffix in ((False, "forward"), (True, "backward")):
    kind(f"depthwise {_suffix}", "conv")(partial(_depthwise, _backward))
    kind(f"conv3d {_suffix}", "conv")(partial(_volumes, _backward))
