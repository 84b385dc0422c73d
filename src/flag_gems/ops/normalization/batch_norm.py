"""BatchNorm (Ioffe and Szegedy, 2015): y = (x - mean) * rstd * weight + bias, with statistics for each channel.

Training uses per_channel.py for small images, single_pass.py for large ones, and otherwise split_reduction.py, which
also serves inference. The `_no_training`, `_no_update` and `_functional` ops and instance norm decompose into these.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flag_gems.engines import elementwise
from flag_gems.engines.layout import like_strides, suggested_strides
from flag_gems.ops.normalization import per_channel, single_pass, split_backward, split_forward, split_reduction
from flag_gems.ops.normalization.parameters import Parameter, packed, parameter_type, saved_type
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import Number, Shape, TensorSpec, contiguous_strides

Pair = tuple[Parameter, Parameter]
Triple = tuple[TensorSpec, TensorSpec, TensorSpec]
Gradients = tuple[Parameter, Parameter, Parameter]

_INFOS = ["native_batch_norm", "_native_batch_norm_legit", "nn.functional.batch_norm", "_batch_norm_with_update"]
_EMPTY = "empty inputs"
STRIDED = "a strided `out=`, and strided operands of `_batch_norm_with_update`: stock's GPU kernels reject most"
_SMALL_IMAGE = 256  # pixels. Up to here it is faster to reduce across images first, as for channels-last.
_JOINED = (64, 32, 16, 8, 12, 4, 10, 6, 15, 9, 7, 5, 3, 2, 1)  # rows. Multiples of 8 allow vector loads.


def _check(x: TensorSpec, *parameters: Parameter) -> torch.dtype:
    valid(x.ndim >= 2, "the input has no channels")
    valid(all(each is None or each.shape == x.shape[1:2] for each in parameters), "a parameter has the wrong shape")
    dtype = parameter_type(x, parameters, mixed=True)
    supported(x.numel > 0, _EMPTY)
    return dtype


def _lines(dense: TensorSpec) -> split_reduction.Lines:
    """A dense tensor in any order of dims is [outer, channels, inner]."""
    channels = dense.shape[1]
    inner = dense.strides[1] if channels > 1 else dense.numel
    outer = dense.numel // (channels * inner)
    if inner == 1 or (inner <= _SMALL_IMAGE and outer >= 32):
        owners, width = split_reduction.Grouping(inner, channels), channels * inner
        # Narrow rows would leave most of a tile empty, so several count as one.
        joined = next(each for each in _JOINED if outer % each == 0) if width < 32 and width % 16 else 1
        return split_reduction.Lines(width * joined, outer // joined, True, owners, owners)
    owners = split_reduction.Grouping(1, channels)
    return split_reduction.Lines(outer * channels, inner, False, owners, owners)


def _planes(dense: TensorSpec) -> single_pass.Planes:
    channels = dense.shape[1]
    inner = dense.strides[1] if channels > 1 else dense.numel
    return single_pass.Planes(channels, dense.numel // (channels * inner), 1, channels, channels)


def _laid_out(p: PlanBuilder, x: TensorSpec, like: TensorSpec, room: Parameter = None) -> TensorSpec:
    """`x` with the strides of `like`. A copy goes into `room`, a result that is then computed in place."""
    if x.has_strides(like.strides):
        return x
    copy = room or p.empty(x.shape, x.dtype, like.strides)
    elementwise.copy(p, copy, x)
    return copy


def _result_strides(p: PlanBuilder, x: TensorSpec) -> Shape:
    return suggested_strides(x.shape, x) if p.stock.keeps_channels_last else like_strides(x)


def _forward(
    p: PlanBuilder,
    x: TensorSpec,
    affine: Pair,
    running: Pair,
    momentum: Number | None,
    eps: Number,
    strides: Shape,
    always_saves: bool,
) -> Triple:
    """`momentum` is None in inference."""
    dtype = _check(x, *affine, *running)
    running_mean, running_var = running
    valid((running_mean is None) == (running_var is None), "one running statistic without the other")
    saved = (x.shape[1] if momentum is not None or always_saves else 0,), saved_type(p, dtype)
    y, mean, rstd = p.output(x.shape, x.dtype, strides), p.output(*saved), p.output(*saved)
    supported(not p.staged, STRIDED)
    lines, x, affine = _lines(y), _laid_out(p, x, y, y), (packed(p, affine[0]), packed(p, affine[1]))
    if momentum is not None:
        p.config("batch_norm_training", {}, **_features(p, x))
        update = None
        if running_mean and running_var:
            update = split_forward.Running(
                running_mean, running_mean.strides[0], running_var, running_var.strides[0], momentum
            )
        if per_channel.suits(p, y):
            per_channel.normalize(p, (y, mean, rstd), x, affine, eps, update)
        elif not single_pass.normalize(p, "batch_norm", _planes(y), (y, mean, rstd), x, affine, eps, update):
            statistics = split_forward.moments(p, lines, x, (mean, rstd), eps, update)
            split_forward.normalize(p, lines, y, x, statistics, affine)
        return y, mean, rstd
    valid(running_mean is not None, "inference without running statistics")
    assert running_mean and running_var
    given = elementwise.contiguous(p, running_mean), elementwise.contiguous(p, running_var)
    split_forward.normalize(p, lines, y, x, given, affine, eps, (mean, rstd) if always_saves else None)
    return y, mean, rstd


@op(
    "native_batch_norm",
    "native_batch_norm.out",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit.out",
    dtypes=FLOATS,
    opinfos=_INFOS,
    declines=f"{_EMPTY}; {STRIDED}",
)
def batch_norm(
    p: PlanBuilder,
    x: TensorSpec,
    weight: Parameter = None,
    bias: Parameter = None,
    running_mean: Parameter = None,
    running_var: Parameter = None,
    training: bool = False,
    momentum: Number = 0.1,  # type: ignore[assignment]
    eps: Number = 1e-5,  # type: ignore[assignment]
) -> Triple:
    affine, running, rate = (weight, bias), (running_mean, running_var), momentum if training else None
    return _forward(p, x, affine, running, rate, eps, _result_strides(p, x), always_saves=p.stock.saves_eval_statistics)


@op(
    "_native_batch_norm_legit.no_stats",
    "_native_batch_norm_legit.no_stats_out",
    name="batch_norm",
    dtypes=FLOATS,
    opinfos=_INFOS,
)
def batch_norm_without_statistics(
    p: PlanBuilder, x: TensorSpec, weight: Parameter, bias: Parameter, training: bool, momentum: Number, eps: Number
) -> Triple:
    return batch_norm(p, x, weight, bias, None, None, training, momentum, eps)


def _reserve(p: PlanBuilder) -> TensorSpec:
    """cuDNN's backward reads this only after a fused activation, which PyTorch never asks for."""
    return p.output((0,), torch.uint8)


@op("_batch_norm_with_update", "_batch_norm_with_update.out", name="batch_norm", dtypes=FLOATS, opinfos=_INFOS)
def batch_norm_with_update(
    p: PlanBuilder,
    x: TensorSpec,
    weight: Parameter,
    bias: Parameter,
    running_mean: TensorSpec,
    running_var: TensorSpec,
    momentum: Number,
    eps: Number,
) -> tuple[TensorSpec, ...]:
    if p.stock.has_dnn_library and x.dtype is not torch.bfloat16:  # stock may pick cuDNN
        _check(x)
        are_dense = all(each is None or each.is_contiguous() for each in (weight, bias, running_mean, running_var))
        supported(are_dense and x.has_strides(suggested_strides(x.shape, x)), STRIDED)
        p.config("library_batch_norm", {}, **_features(p, x), training=True)
    return *batch_norm(p, x, weight, bias, running_mean, running_var, True, momentum, eps), _reserve(p)


def _check_as_library(p: PlanBuilder, x: TensorSpec, *required: Parameter) -> Shape:
    """What cuDNN and MIOpen ask on top. Returns the strides of their result."""
    strides = suggested_strides(x.shape, x)
    valid(p.stock.has_dnn_library and 2 <= x.ndim <= 5 and x.has_strides(strides), "the input's layout")
    wide = compute_type(x.dtype)
    valid(all(each is not None and each.dtype is wide and each.is_contiguous() for each in required), "a parameter")
    valid(x.dtype is not torch.bfloat16, "dtype bfloat16")
    return strides


@op("cudnn_batch_norm", name="batch_norm", dtypes=FLOATS, opinfos=_INFOS)
def cudnn_batch_norm(
    p: PlanBuilder,
    x: TensorSpec,
    weight: TensorSpec,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    training: bool,
    momentum: Number,
    eps: Number,
) -> tuple[TensorSpec, ...]:
    strides = _check_as_library(p, x, weight, bias, *filter(None, (running_mean, running_var)))
    p.config("library_batch_norm", {}, **_features(p, x), training=training)
    affine, running, rate = (weight, bias), (running_mean, running_var), momentum if training else None
    return *_forward(p, x, affine, running, rate, eps, strides, always_saves=False), _reserve(p)


def _features(p: PlanBuilder, x: TensorSpec) -> dict[str, object]:
    """For routing: the libraries' kernels differ from PyTorch's own in where they are fast."""
    staged = not x.numel or not (per_channel.suits(p, x) or x.strides[1] >= single_pass.SMALLEST)
    return {"numel": x.numel, "dtype": x.dtype, "channels_last": x.strides[1] == 1, "staged": staged}


def _gradient_strides(p: PlanBuilder, x: TensorSpec, training: bool) -> Shape:
    """Stock's, which on a GPU depend on which of its kernels it picks."""
    suggested = suggested_strides(x.shape, x)
    if p.stock.keeps_channels_last:
        return suggested
    return suggested if training and x.has_strides(suggested) else contiguous_strides(x.shape)


def _backward(
    p: PlanBuilder,
    dy: TensorSpec,
    x: TensorSpec,
    weight: Parameter,
    saved: Pair,
    eps: Number | None,
    training: bool,
    mask: Sequence[bool],
    strides: Shape,
) -> Gradients:
    """With `eps`, `saved` are the running mean and variance."""
    mean, rstd = saved
    valid(dy.shape == x.shape and dy.dtype is x.dtype, "the gradient's shape or dtype differs from the input's")
    valid(all(each is not None and each.shape == x.shape[1:2] for each in saved), "a statistic is missing")
    valid(weight is not None or not any(mask[1:]), "the gradient of a missing parameter")
    assert mean and rstd
    dx = p.output(x.shape, x.dtype, strides) if mask[0] else None
    dweight, dbias = (p.output(weight.shape, weight.dtype) if wanted and weight else None for wanted in mask[1:])
    dense = dx or x.as_strided(x.shape, like_strides(x))
    given = elementwise.contiguous(p, mean), elementwise.contiguous(p, rstd)
    if training or mask[1] or mask[2]:
        x = _laid_out(p, x, dense)
    operands = ((dx, dweight, dbias), _laid_out(p, dy, dense, dx), x, given, packed(p, weight))
    if training and per_channel.suits(p, dense):
        per_channel.differentiate(p, *operands)
    elif not (training and single_pass.differentiate(p, "batch_norm", _planes(dense), *operands)):
        split_backward.differentiate(p, _lines(dense), *operands, eps, training)
    return dx, dweight, dbias


@op("native_batch_norm_backward", dtypes=FLOATS, opinfos=_INFOS, declines=_EMPTY)
def batch_norm_backward(
    p: PlanBuilder,
    dy: TensorSpec,
    x: TensorSpec,
    weight: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    mean: Parameter,
    rstd: Parameter,
    training: bool,
    eps: Number,
    mask: Sequence[bool],
) -> Gradients:
    dtype = _check(x, weight, running_mean, running_var)
    p.config("batch_norm_gradients", {}, **_features(p, x), training=training)
    if training:
        valid(
            all(each is None or each.dtype is saved_type(p, dtype) for each in (mean, rstd)),
            "mean or rstd has the wrong dtype",
        )
    saved, strides = (
        (mean, rstd) if training else (running_mean, running_var),
        _gradient_strides(p, x, training),
    )
    return _backward(p, dy, x, weight, saved, None if training else eps, training, mask, strides)


@op(
    "cudnn_batch_norm_backward", "miopen_batch_norm_backward", name="batch_norm_backward", dtypes=FLOATS, opinfos=_INFOS
)
def library_batch_norm_backward(
    p: PlanBuilder,
    x: TensorSpec,
    dy: TensorSpec,
    weight: TensorSpec,
    running_mean: Parameter,
    running_var: Parameter,
    mean: Parameter,
    rstd: Parameter,
    eps: Number,
    reserve: Parameter = None,
) -> Gradients:
    valid((p.schema.key == "miopen_batch_norm_backward") == (torch.version.hip is not None), "the other library")
    strides = _check_as_library(p, x, weight, mean, rstd)
    _check(x, weight)
    p.config("library_batch_norm_backward", {}, **_features(p, x))
    return _backward(p, dy, x, weight, (mean, rstd), None, True, (True, True, True), strides)
