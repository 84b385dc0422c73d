"""Group norm, batch norm and weight norm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from flag_gems.harness.calls import backward, call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.normalization import batch_norm, group_norm, weight_norm
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.testing.cases.normalization.layer_norm import large_mean
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, reference

EXPECTED_DECLINES.update(
    batch_norm={"empty inputs", batch_norm.STRIDED},
    batch_norm_backward={"empty inputs"},
    group_norm={"groups of no elements", group_norm.STRIDED},
    group_norm_backward={"groups of no elements", group_norm.STRIDED},
    weight_norm_interface={weight_norm.STRIDED},
)


def _images(t: Tensors) -> Iterator[tuple[torch.Tensor, int]]:
    yield t(3, 6, 5, 7), 2
    yield t(2, 4, 8, 8) + large_mean(t), 4
    yield t(1, 6, 100, 120) + 3, 2  # a group is too long for one program
    yield t(2, 6, 59, 61) + large_mean(t), 2  # groups that programs share, and that start inside a vector
    yield t(1, 8, 35, 31), 1  # channels that start inside a vector
    yield t(2, 6), 1
    yield t(0, 6, 4), 3
    if t.on_cpu:
        yield t(2, 5, 7, 6).permute(0, 3, 1, 2), 3
    else:
        yield t(3, 40, 99, 101), 4


@cases("group_norm")
def group_norms(t: Tensors) -> Cases:
    for x, groups in _images(t):
        n, c = x.shape[:2]
        yield call("native_group_norm", x, t(c), t(c), n, c, math.prod(x.shape[2:]), groups, 1e-5)
    yield call("native_group_norm", t(2, 6, 4), None, None, 2, 6, 4, 3, 0.1)
    yield call("native_group_norm", t(2, 6, 4), None, None, 2, 6, 4, 4, 0.1)


@cases("group_norm_backward")
def group_norm_backwards(t: Tensors) -> Cases:
    def case(x: torch.Tensor, groups: int, mask: list[bool]) -> Cases:
        sizes = (*x.shape[:2], math.prod(x.shape[2:]), groups)
        weight = t(x.shape[1]) if any(mask[1:]) else None
        _, mean, rstd = torch.ops.aten.native_group_norm(x, weight, None, *sizes, 1e-5)
        yield call("native_group_norm_backward", torch.randn_like(x), x, mean, rstd, weight, *sizes, mask)

    for x, groups in _images(t):
        yield from case(x, groups, [True, True, True])
    for mask in ([True, False, False], [False, True, True]):
        yield from case(t(3, 6, 5, 7), 2, mask)


def _batches(t: Tensors) -> Iterator[torch.Tensor]:
    yield t(3, 4, 5, 7)
    yield t(2, 3, 50, 52) + large_mean(t)
    yield t(7, 100, 20, 30) + large_mean(t) if not t.on_cpu else t(3, 2, 30, 45) + large_mean(t)  # whole channels
    yield t(3, 2, 1408) + 2
    yield t(2, 3, 2601)[..., 1:]  # goes through the staged kernels
    yield t(33, 5, 3, 3)  # images so small that their pixels are columns
    yield t(3, 9, 11, 72).permute(0, 3, 1, 2) + 2
    yield t(70, 5)
    yield t(3, 4, 5, 14)[..., ::2]
    if not t.on_cpu:
        yield t(40, 28, 28, 96).permute(0, 3, 1, 2)
        yield t(64, 96, 14, 14)


def _parameters(t: Tensors, channels: int) -> list[torch.Tensor]:
    return [t(channels), t(channels), t(channels), t(channels).abs() + 0.5]


@cases("batch_norm")
def batch_norms(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))
    for x in _batches(t):
        for training in (True, False):
            parameters = _parameters(wide, x.shape[1])
            yield call("_native_batch_norm_legit", x, *parameters, training, 0.1, 1e-5)
            if not t.on_cpu:  # cuDNN's ops, where it takes the call
                weight, bias, mean, variance = parameters
                yield partial(F.batch_norm, x, mean, variance, weight, bias, training)
    x = t(3, 4, 5, 7)
    yield call("native_batch_norm", x, *_parameters(t, 4), False, 0.1, 1e-5)
    yield call("native_batch_norm", x, t(4), None, None, None, True, 0.1, 1e-5)
    yield call("_native_batch_norm_legit", x, None, None, t(8)[::2], t(4).abs(), True, 0.3, 0.1)
    yield call("_native_batch_norm_legit.no_stats", x, None, t(4), True, 0.1, 1e-5)
    yield call("_batch_norm_with_update", x, *_parameters(wide, 4), 0.1, 1e-5)


@cases("batch_norm_backward")
def batch_norm_backwards(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))

    def case(x: torch.Tensor, training: bool, mask: list[bool]) -> Cases:
        weight, bias, *running = _parameters(wide, x.shape[1])
        saved = torch.ops.aten.native_batch_norm(x, weight, bias, *running, training, 0.1, 1e-5)[1:]
        yield call("native_batch_norm_backward", torch.randn_like(x), x, weight, *running, *saved, training, 1e-5, mask)

    def through_autograd(x: torch.Tensor) -> None:
        weight, bias = wide(x.shape[1], grad=True), wide(x.shape[1], grad=True)
        backward(F.batch_norm(x.detach().requires_grad_(), None, None, weight, bias, True))

    for x in _batches(t):
        yield from case(x, True, [True, True, True])
        if not t.on_cpu:
            yield partial(through_autograd, x)
    for mask in ([True, True, True], [True, False, False], [False, True, True]):
        yield from case(t(3, 4, 5, 7), False, mask)
    yield from case(t(3, 4, 5, 7), True, [True, False, False])


@reference("_weight_norm_interface")
def _weight_norm(v: torch.Tensor, g: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Stock's GPU kernel is only as exact as float32, even in float64."""
    norms = torch.linalg.vector_norm(v.movedim(dim, 0).reshape(v.shape[dim], -1), dim=1).view(g.shape)
    return v * (g / norms), norms


@cases("weight_norm_interface", "weight_norm_interface_backward")
def weight_norms(t: Tensors) -> Cases:
    for shape, dim in (((10, 4, 3), 0), ((3, 2500), 0), ((300, 2, 20), 2)):
        v, g = t(*shape), t(*(size if i == dim else 1 for i, size in enumerate(shape)))
        yield call("_weight_norm_interface", v, g, dim)
        yield call("_weight_norm_interface_backward", t(*shape), v, g, torch._weight_norm_interface(v, g, dim)[1], dim)
