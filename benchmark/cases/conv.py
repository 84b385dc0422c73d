"""ResNet-50's convolutions at a batch of 64, beside cuDNN."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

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


def _layer(t: Tensors, layer: tuple[int, ...], channels_last: bool, backward: bool) -> Case:
    side, inputs, outputs, taps, stride = layer
    steps = ([stride] * 2, [taps // 2] * 2, [1, 1], False, [0, 0], 1)
    shapes = [(BATCH, inputs, side, side), (outputs, inputs, taps, taps)]
    result = (BATCH, outputs, side // stride, side // stride)
    wanted = [inputs > 3, True, False]

    def make() -> list[torch.Tensor]:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return [t(*shape).contiguous(memory_format=layout) for shape in ([result, *shapes] if backward else shapes)]

    def run(*tensors: torch.Tensor) -> object:
        if backward:
            return torch.ops.aten.convolution_backward(*tensors, None, *steps, wanted)
        return torch.ops.aten.convolution(*tensors, None, *steps)

    label = f"{side} x {side}, {inputs} to {outputs}, {taps} x {taps} / {stride}, {'NHWC' if channels_last else 'NCHW'}"
    flops = 2.0 * BATCH * (side // stride * taps) ** 2 * inputs * outputs
    return Case(label, make, run, flops=flops * (sum(wanted) if backward else 1))


@kind("conv2d", "conv")
def forward(t: Tensors) -> Iterator[Case]:
    yield from (_layer(t, layer, True, False) for layer in LAYERS)
    yield from (_layer(t, layer, False, False) for layer in LAYERS[1:3])


@kind("conv2d backward", "conv")
def backward(t: Tensors) -> Iterator[Case]:
    yield from (_layer(t, layer, True, True) for layer in LAYERS[1:5])
    yield _layer(t, LAYERS[4], False, True)
