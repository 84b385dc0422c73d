"""Linear layers with float32 adapters against PEFT's formula, forward and backward, in the suite `fused`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.benchmark.case import Case, kind
from flag_gems.benchmark.cases.fused.serving import near
from flag_gems.fused.lora.linear import Layer, Settings, lora_linear
from flag_gems.harness.tensors import Tensors

TOKENS, SCALE = 8192, 2.0
GROUPS = {"q, k, v": (4096, (4096, 1024, 1024)), "gate, up": (4096, (14336, 14336)), "down": (14336, (4096,))}


def _fused(x: Tensor, layers: Sequence[Layer], rank: int) -> Sequence[Tensor]:
    return lora_linear(layers, Settings(rank, torch.float32, SCALE, 0), torch.float32, x, None, None)


def _eager(x: Tensor, layers: Sequence[Any], rank: int) -> Sequence[Tensor]:
    return [(F.linear(x, w) + F.linear(F.linear(x.float(), a), b) * SCALE).to(x.dtype) for w, _, a, b in layers]


def _step(forward: Any, rank: int, x: Tensor, grads: list[Tensor], *parameters: Tensor) -> Any:
    layers = [Layer(parameters[i], None, *parameters[i + 1 : i + 3]) for i in range(0, len(parameters), 3)]
    trained = [x, *(each for each in parameters if each.requires_grad)]
    return torch.autograd.grad(forward(x, layers, rank), trained, grads)


@kind("fused lora", "fused")
def groups(t: Tensors) -> Iterator[Case]:
    floats = t.of(torch.float32)

    def make(inputs: int, widths: Sequence[int], rank: int) -> Any:
        layers = [(t(each, inputs), floats(rank, inputs, grad=True), floats(each, rank, grad=True)) for each in widths]
        return t(TOKENS, inputs, grad=True), [t(TOKENS, each) for each in widths], *sum(layers, ())

    def all_near(ours: Any, theirs: Any) -> bool:
        return all(near(a.flatten(), b.flatten()) for a, b in zip(ours, theirs))

    for name, rank in (*((name, 16) for name in GROUPS), ("q, k, v", 64)):
        ours, eager = (partial(_step, each, rank) for each in (_fused, _eager))
        yield Case(
            f"{name} of an 8B model, rank {rank}", partial(make, *GROUPS[name], rank), ours, check=all_near, stock=eager
        )
