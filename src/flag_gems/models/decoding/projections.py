"""The `forward` of a twin's linear layers, norms and MLPs, and how they fold into each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.activation.gated import gated
from flag_gems.fused.decoding.linear import DTYPES, decode_linear, decode_norm
from flag_gems.models import lora
from flag_gems.models.patching import is_ours
from flag_gems.models.recognition.calls import match_call
from flag_gems.models.recognition.mlps import GatedMLP, match_mlp
from flag_gems.models.recognition.norms import Norm, match_norm
from flag_gems.models.recognition.specimen import Specimen
from flag_gems.ops.matmul.skinny.plan import MOST_ROWS

_ROUNDING_AND_LAYOUT = ("style", "dtype", "transposed", "heeds_autocast")  # fields of a `Norm`


class Weight(NamedTuple):
    """In one of `decode_linear`'s formats."""

    values: Tensor
    scales: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype  # of the input

    @property
    def kind(self) -> tuple[Any, ...]:
        """Weights of one kind can share a launch."""
        others = [None if each is None else each.dtype for each in (self.scales, self.bias)]
        group = self.scales is not None and self.scales.ndim == 3 and len(self.scales)
        return self.dtype, self.values.dtype, self.values.shape[1:], group, *others

    def halves(self) -> list[Weight] | None:
        if self.values.ndim != 2:
            return None
        parts = [(None, None) if each is None else each.chunk(2) for each in self[:3]]
        return [Weight(*half, self.dtype) for half in zip(*parts)]  # type: ignore[call-arg]


def _unpacked(weight: Any) -> tuple[Tensor, Tensor | None] | None:
    """The values and scales of a plain weight, or of one that torchao has quantised without its activations."""
    if is_ours(weight):
        return weight, None
    home, name = type(weight).__module__.partition(".")[0], type(weight).__name__
    if home != "torchao" or any(
        getattr(weight, each, None) is not None for each in ("act_pre_scale", "act_quant_kwargs")
    ):
        return None
    n, k = weight.shape
    if name == "Int4TilePackedTo4dTensor" and weight.qdata.shape == (n / 8, k / 128, 32, 4) and not torch.version.hip:
        return weight.qdata, weight.scale_and_zero
    if name == "Int8Tensor" and weight.scale.numel() == n and tuple(weight.block_size) == (1, k):
        return weight.qdata, weight.scale.flatten()
    return None


def weight_of(linear: Any) -> Weight | None:
    """Of an `nn.Linear`, if `decode_linear` takes it as it is."""
    weight, bias = linear.weight, linear.bias
    found = _unpacked(weight)
    if found is None or weight.dtype not in DTYPES or not weight.numel():
        return None
    tensors = [each for each in (*found, bias) if each is not None]
    return (
        Weight(*found, bias, weight.dtype) if all(is_ours(each) and each.is_contiguous() for each in tensors) else None
    )


def is_small(x: Any) -> bool:
    """Whether it is a few rows that the fused ops take."""
    return is_ours(x) and x.dtype in DTYPES and x.ndim > 0 and 0 < x.numel() <= MOST_ROWS * x.shape[-1]


def _rows(x: Any) -> Any:
    if x is None:
        return None
    return (x if x.stride(-1) == 1 else x.contiguous()).reshape(-1, x.shape[-1])


@dataclass
class NormForward:
    module: nn.Module
    specimen: Specimen
    norm: Norm  # what it computes in float32
    weight: Tensor

    @property
    def eps(self) -> float:
        return self.norm.eps

    @property
    def offset(self) -> float:
        return float(self.norm.offset)

    def takes(self, x: Any) -> bool:
        if not (is_ours(x) and x.dtype is self.weight.dtype and x.shape[-1:] == self.weight.shape):
            return False
        found = match_call(match_norm, self.specimen, self.module, (x,), {})[0]  # its code may ask for the dtype
        if found is None or found.style == "layer" or found.dtype is not x.dtype:
            return False
        return self.norm == found._replace(**{name: getattr(self.norm, name) for name in _ROUNDING_AND_LAYOUT})

    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return decode_norm(_rows(x), self.weight, self.eps, self.offset, _rows(residual)).view(x.shape)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fits = len(args) == 1 and not kwargs and self.takes(*args)
        return self.run(*args) if fits else self.module.forward(*args, **kwargs)


@dataclass
class LinearForward:
    module: nn.Module
    source: Tensor  # its parent may swap this for another during the call
    weight: Weight

    def __call__(self, input: Tensor) -> Tensor:
        fits = is_small(input) and input.dtype is self.weight.dtype and self.module.weight is self.source
        return _multiply(input, [self.weight]) if fits else self.module.forward(input)


def forward_of(module: nn.Module | None, kind: Any, x: Tensor | None = None) -> Any:
    """The twin's `forward`, if it is of this kind. A norm must also take `x`."""
    forward: Any = None if module is None else vars(module).get("forward")
    return forward if type(forward) is kind and (x is None or forward.takes(x)) else None


def _multiply(
    x: Tensor, weights: Sequence[Weight], before: nn.Module | None = None, activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`before` is None, or a norm that takes `x`."""
    norm = forward_of(before, NormForward)
    values, scales, biases = ([each[i] for each in weights if each[i] is not None] for i in range(3))
    folded = (norm.weight, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)
    y = decode_linear(_rows(x), values, scales, biases, *folded, activation, _rows(residual))
    return y.view(*x.shape[:-1], -1)


def _joint_weights(x: Tensor, layers: Sequence[nn.Module]) -> list[Weight] | None:
    forwards = [forward_of(each, LinearForward) for each in layers]
    if not (all(forwards) and is_small(x)) or forwards[0].weight.dtype is not x.dtype:
        return None
    return [each.weight for each in forwards] if len({each.weight.kind for each in forwards}) == 1 else None


def _normed(x: Tensor, before: nn.Module | None, layers: Sequence[nn.Module]) -> tuple[Tensor, nn.Module | None]:
    """Applies `before` now unless it can be folded, since it may change the dtype."""
    if before is None or (forward_of(before, NormForward, x) and _joint_weights(x, layers)):
        return x, before
    return before(x), None


def project(x: Tensor, before: nn.Module | None, layers: Sequence[Any]) -> Sequence[Tensor]:
    """Each of `layers` applied to `before(x)`, in one launch where their weights allow."""
    x, before = _normed(x, before, layers)
    weights = _joint_weights(x, layers)
    if weights is None:
        return lora.project(layers, x) or [each(x) for each in layers]
    return _multiply(x, weights, before).split([each.weight.shape[0] for each in layers], -1)


def add(residual: Tensor | None, x: Tensor, after: nn.Module | None = None) -> Tensor:
    """residual + after(x)"""
    norm = forward_of(after, NormForward, x)
    if norm and (residual is None or residual.dtype is x.dtype):
        return norm.run(x, residual)
    x = x if after is None else after(x)
    return x if residual is None else residual + x


def project_and_add(residual: Tensor | None, x: Tensor, layer: nn.Module) -> Tensor:
    """residual + layer(x)"""
    weights = _joint_weights(x, [layer])
    if weights and residual is not None and residual.dtype is x.dtype:
        return _multiply(x, weights, residual=residual)
    return add(residual, layer(x))


@dataclass
class MLPForward:
    module: nn.Module
    specimen: Specimen
    mlp: GatedMLP  # what it computes in float32
    heads: list[nn.Module]  # gate and up, or one layer whose first half is the gate
    down: nn.Module

    def run(self, x: Tensor, before: nn.Module | None = None, residual: Tensor | None = None) -> Tensor:
        """residual + mlp(before(x))"""
        x, before = _normed(x, before, self.heads)
        if match_call(match_mlp, self.specimen, self.module, (x,), {})[0] != self.mlp:  # as it may in float16
            return add(residual, self.module.forward(x if before is None else before(x)))
        weights = _joint_weights(x, self.heads)
        if weights and len(weights) == 1:
            weights = weights[0].halves()
        if weights:
            return project_and_add(residual, _multiply(x, weights, before, self.mlp.activation), self.down)
        parts = project(x, before, self.heads)
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
        return project_and_add(residual, gated(gate, up, self.mlp.activation, None), self.down)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fits = len(args) == 1 and not kwargs and is_small(*args)
        return self.run(*args) if fits else self.module.forward(*args, **kwargs)
