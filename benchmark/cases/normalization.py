"""Norms: about 100 MB an operand in the `memory` suite, 1 to 10 MB in `mid`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.tensors import Tensors

aten = torch.ops.aten
Shapes = Sequence[tuple[int, ...]]


def _kind(name: str, make: Callable[..., Any], run: Callable[..., Any], **suites: Shapes) -> None:
    def cases(shapes: Shapes, t: Tensors) -> Iterator[Case]:
        for shape in shapes:
            yield Case(" x ".join(map(str, shape)), partial(make, t, *shape), run)

    for suite, shapes in suites.items():
        kind(name, suite)(partial(cases, shapes))


def _rows(t: Tensors, m: int, n: int) -> tuple[Any, ...]:
    return t(m, n), [n], t(n), t(n)


def _layer_norm_saved(t: Tensors, m: int, n: int) -> tuple[Any, ...]:
    x, shape, weight, bias = _rows(t, m, n)
    return t(m, n), x, shape, *aten.native_layer_norm(x, shape, weight, bias, 1e-5)[1:], weight, bias, [True] * 3


def _rms_norm_saved(t: Tensors, m: int, n: int) -> tuple[Any, ...]:
    x = t(m, n)
    return t(m, n), x, [n], x.float().square().mean(1, keepdim=True).rsqrt(), t(n), [True] * 2


LONG = [(12800, 4096), (10001, 5120), (12007, 4099)]
MID = [(2048, 768), (513, 4096)]
_kind("layer_norm", _rows, F.layer_norm, memory=LONG, mid=MID, other=[(3200, 16384), (64, 802816), (1, 768)])
_kind("layer_norm, short rows", _rows, F.layer_norm, memory=[(65536, 768), (400001, 128)], mid=[(12544, 96)])
_kind(
    "layer_norm backward",
    _layer_norm_saved,
    aten.native_layer_norm_backward,
    memory=[*LONG, (65536, 768)],
    mid=MID,
    other=[(400001, 128), (4096, 12288), (64, 768)],
)
_kind(
    "rms_norm",
    lambda t, m, n: (t(m, n), [n], t(n), 1e-6),
    lambda *arguments: aten._fused_rms_norm(*arguments)[0],
    memory=LONG,
    mid=MID,
    other=[(400001, 128), (1, 4096)],
)
_kind("rms_norm backward", _rms_norm_saved, aten._fused_rms_norm_backward, other=[(12800, 4096), (8191, 2048)])


def _groups(t: Tensors, *shape: int) -> tuple[Any, ...]:
    return t(*shape), 32, t(shape[1]), t(shape[1])


def _group_norm_saved(t: Tensors, n: int, c: int, h: int, w: int) -> tuple[Any, ...]:
    x, weight = t(n, c, h, w), t(c)
    _, mean, rstd = aten.native_group_norm(x, weight, None, n, c, h * w, 32, 1e-5)
    return t(n, c, h, w), x, mean, rstd, weight, n, c, h * w, 32, [True] * 3


_kind(
    "group_norm",
    _groups,
    F.group_norm,
    memory=[(10, 320, 128, 128), (64, 256, 56, 56), (27, 512, 61, 59)],
    mid=[(2, 320, 64, 64), (2, 1280, 16, 16)],
    other=[(1, 128, 512, 512), (32, 320, 71, 71)],
)
_kind(
    "group_norm backward",
    _group_norm_saved,
    aten.native_group_norm_backward,
    other=[(64, 256, 56, 56), (2, 1280, 16, 16)],
)


def _batch(dtype: torch.dtype, channels_last: bool, t: Tensors, n: int, c: int, h: int, w: int) -> tuple[Any, ...]:
    """The input, running mean, running variance, weight and bias, as under autocast."""
    x = t.of(dtype)(n, h, w, c).permute(0, 3, 1, 2) if channels_last else t.of(dtype)(n, c, h, w)
    wide = t.of(torch.float32)
    return x, wide(c), wide(c).abs() + 0.5, wide(c), wide(c)


def _batch_norm_saved(*arguments: Any) -> tuple[Any, ...]:
    x, *running, weight, bias = _batch(*arguments)
    _, mean, rstd, reserve, library = aten._batch_norm_impl_index(x, weight, bias, *running, True, 0.1, 1e-5, True)
    return library, x, torch.randn_like(x), weight, *running, mean, rstd, True, 1e-5, [True] * 3, reserve


RESNET = [(64, 256, 56, 56), (64, 1024, 14, 14), (64, 512, 7, 7)]
# PyTorch runs bfloat16 in its own kernels, and float16 in cuDNN's.
for _dtype, _name in ((torch.bfloat16, ""), (torch.float16, " (fp16)")):
    for _last, _format in ((False, ""), (True, ", channels last")):
        _make = partial(_batch, _dtype, _last)
        _kind(f"batch_norm{_format}{_name}", _make, partial(F.batch_norm, training=True), other=RESNET)
        _kind(f"batch_norm, inference{_format}{_name}", _make, F.batch_norm, other=[] if _name else RESNET[:1])
        _make = partial(_batch_norm_saved, _dtype, _last)
        _kind(f"batch_norm backward{_format}{_name}", _make, aten._batch_norm_impl_index_backward, other=RESNET)


def _weight_norm_saved(t: Tensors, m: int, n: int) -> tuple[Any, ...]:
    return t(m, n), t(m, n), t(m, 1), t.of(torch.float32)(m, 1).abs() + 1, 0


_kind("weight_norm", lambda t, m, n: (t(m, n), t(m, 1), 0), aten._weight_norm_interface, other=[(1024, 5120)])
_kind("weight_norm, last dim", lambda t, m, n: (t(m, n), t(1, n), 1), aten._weight_norm_interface, other=[(36864, 128)])
_kind("weight_norm backward", _weight_norm_saved, aten._weight_norm_interface_backward, other=[(1024, 5120)])
