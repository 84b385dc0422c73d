"""`convolution` and its backward: stock's checks and memory formats."""

from __future__ import annotations

import math
import os

import torch

from flag_gems.engines.layout import channels_last_strides, looks_channels_last
from flag_gems.engines.reduction import SUM, reduce
from flag_gems.ops.conv import depthwise, passes, patches
from flag_gems.ops.conv.passes import Convolution
from flag_gems.ops.matmul.gemm import PlanGemm
from flag_gems.ops.matmul.portable import plan_portable
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES
from flag_gems.runtime.planning.operands import Shape, TensorSpec

_OPINFOS = [f"nn.functional.{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]
_DECLINES = "empty tensors; strides whose product exceeds 1,024"


def _planar(x: TensorSpec) -> TensorSpec:
    """A 1-d convolution's tensor as that of a 2-d one of height 1."""
    if x.ndim >= 4:
        return x
    (a, b, width), (sa, sb, step) = x.shape, x.strides
    return x.as_strided((a, b, 1, width), (sa, sb, width * step, step))


class _Geometry:
    """The arguments that the forward and the backward share, checked, and with two or three spatial dims."""

    def __init__(
        self, p: PlanBuilder, x: TensorSpec, weight: TensorSpec, stride: Shape, padding: Shape, dilation: Shape,
        transposed: bool, output_padding: Shape, groups: int,
    ) -> None:  # fmt: skip
        valid(
            x.ndim == weight.ndim >= 3 and x.dtype is weight.dtype, "the input and the weight differ in rank or dtype"
        )
        valid(x.ndim <= 5, "more than three spatial dims")
        supported(x.numel and weight.numel, "an empty tensor")
        rank = x.ndim - 2

        def both(values: Shape, least: int) -> Shape:
            valid(len(values) in (1, rank) and min(values) >= least, "a stride, padding or dilation is invalid")
            return (least,) * (2 - rank) + tuple(values) * (rank // len(values))

        self.p, self.rank, self.groups, self.transposed = p, rank, groups, transposed
        self.steps = both(stride, 1), both(padding, 0), both(dilation, 1)
        extra = both(output_padding, 0)
        supported(math.prod(self.steps[0]) <= 1024, "very long strides")
        valid(groups > 0 and weight.shape[0] % groups == 0, "the groups do not divide the weight")
        wide, narrow = weight.shape[0], weight.shape[1] * groups
        valid(x.shape[1] == (wide if transposed else narrow), "the input's channels do not match the weight's")
        sizes = []
        for size, taps, step, pad, gap, more in zip(
            _planar(x).shape[2:], _planar(weight).shape[2:], *self.steps, extra
        ):
            reach = gap * (taps - 1) + 1
            valid(not transposed or more < max(step, gap), "the output padding is too large")
            sizes.append(
                (size - 1) * step - 2 * pad + reach + more if transposed else (size + 2 * pad - reach) // step + 1
            )
        valid(min(sizes) > 0, "the output would be empty")
        self.result_shape = (x.shape[0], narrow if transposed else wide, *sizes[-rank:])
        # Stock makes a 1-d input contiguous first, and only cuDNN has channels-last kernels, none for float64.
        keeps_strides = rank > 1 or x.is_contiguous()
        self.channels_last = looks_channels_last(_planar(weight)) or (keeps_strides and looks_channels_last(_planar(x)))
        if self.channels_last and p.stock.has_dnn_library:
            is_cudnn = not transposed or all(more < step for more, step in zip(extra, self.steps[0]))
            self.channels_last = is_cudnn and x.dtype is not torch.float64 and p.setting("cudnn")
        if variable := p.stock.conv_nhwc_variable:
            self.channels_last &= os.environ.get(variable) == "1"
        taps, (strides, pads, gaps) = _planar(weight).shape[2:], self.steps
        self.is_depthwise = rank < 3 and wide == narrow == groups > 1 and depthwise.applies(taps, strides, gaps)
        is_plain = x.dtype in HALVES and groups == 1 and not transposed and not any(pads) and max(gaps) == 1
        self.has_patches = is_plain and taps == strides and max(taps) > 1

    def result(self, shape: Shape, dtype: torch.dtype) -> TensorSpec:
        if not self.channels_last:
            return self.p.output(shape, dtype)
        strides = channels_last_strides(shape if self.rank > 1 else (*shape[:2], 1, shape[2]))
        return self.p.output(shape, dtype, strides if self.rank > 1 else (*strides[:2], strides[3]))

    def between(self, x: TensorSpec, weight: TensorSpec, result: TensorSpec) -> Convolution:
        """The ordinary convolution between an op's input and result, which for a transposed one runs backwards."""
        first, last = (result, x) if self.transposed else (x, result)
        return Convolution(_planar(first), _planar(weight), _planar(last), *self.steps, self.groups)

    def route(self, name: str, x: TensorSpec, weight: TensorSpec) -> None:
        """Decides for the whole call, since the rules of its copies and GEMMs do not compare them with cuDNN."""
        self.p.config(
            f"{name}_depthwise" if self.is_depthwise else f"{name}_patches" if self.has_patches else name,
            {},
            dtype=x.dtype,
            dims=self.rank,
            channels_last=self.channels_last,
            transposed=self.transposed,
            channels=weight.shape[1],
            outputs=weight.shape[0] // self.groups,
            taps=math.prod(weight.shape[2:]),
            stride=math.prod(self.steps[0]),
            groups=self.groups,
            pixels=x.numel // x.shape[1],
        )
        self.p.require_measurement()  # now: a matmul that beats cuBLAS, further down, need not beat cuDNN


@op("convolution", dtypes=FLOATS, opinfos=_OPINFOS, declines=_DECLINES)
def convolution(
    p: PlanBuilder, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, stride: Shape, padding: Shape,
    dilation: Shape, transposed: bool, output_padding: Shape, groups: int, *, plan_gemm: PlanGemm = plan_portable,
) -> TensorSpec:  # fmt: skip
    geometry = _Geometry(p, x, weight, stride, padding, dilation, transposed, output_padding, groups)
    shape = geometry.result_shape
    valid(bias is None or (bias.shape == shape[1:2] and bias.dtype is x.dtype), "the bias has the wrong shape or dtype")
    geometry.route("conv_forward", x, weight)
    out = geometry.result(shape, x.dtype)
    conv = geometry.between(x, weight, out)
    with p.without_routing():
        if geometry.is_depthwise:
            (depthwise.backward_data if transposed else depthwise.forward)(p, conv, bias, geometry.channels_last)
        elif geometry.has_patches:
            patches.forward(p, conv, bias, geometry.channels_last, plan_gemm)
        else:
            (passes.backward_data if transposed else passes.forward)(p, conv, bias, plan_gemm)
    return out


@op("convolution_backward", dtypes=FLOATS, opinfos=_OPINFOS, declines=_DECLINES)
def convolution_backward(
    p: PlanBuilder, grad: TensorSpec, x: TensorSpec, weight: TensorSpec, bias_sizes: Shape | None, stride: Shape,
    padding: Shape, dilation: Shape, transposed: bool, output_padding: Shape, groups: int, wanted: tuple[bool, ...],
    *, plan_gemm: PlanGemm = plan_portable,
) -> tuple[TensorSpec | None, ...]:  # fmt: skip
    geometry = _Geometry(p, x, weight, stride, padding, dilation, transposed, output_padding, groups)
    valid(grad.shape == geometry.result_shape and grad.dtype is x.dtype, "the gradient has the wrong shape or dtype")
    geometry.route("conv_backward", x, weight)
    x_grad = geometry.result(x.shape, x.dtype) if wanted[0] else None
    weight_grad = geometry.result(weight.shape, x.dtype) if wanted[1] else None
    bias_grad = p.output(grad.shape[1:2], x.dtype) if wanted[2] else None
    with p.without_routing():
        _plan_gradients(geometry, grad, x, weight, (x_grad, weight_grad, bias_grad), plan_gemm)
    return x_grad, weight_grad, bias_grad


def _plan_gradients(
    geometry: _Geometry, grad: TensorSpec, x: TensorSpec, weight: TensorSpec, results: tuple[TensorSpec | None, ...],
    plan_gemm: PlanGemm,
) -> None:  # fmt: skip
    p, transposed, (x_grad, weight_grad, bias_grad) = geometry.p, geometry.transposed, results
    last, fuses_bias = geometry.channels_last, geometry.is_depthwise and weight_grad and not transposed
    if bias_grad and not fuses_bias:
        reduce(p, SUM, (bias_grad,), (grad,), (0, *range(2, grad.ndim)), label="sum", dtype=x.dtype)
    if geometry.is_depthwise:
        grad = depthwise.in_format(p, _planar(grad), last)
    elif x_grad and weight_grad:  # one copy for both passes
        grad = passes.channels_last(p, geometry.between(x, weight, grad), _planar(grad))
    if x_grad:
        conv = geometry.between(x_grad, weight, grad)
        if geometry.is_depthwise:
            (depthwise.forward if transposed else depthwise.backward_data)(p, conv, None, last)
        elif geometry.has_patches:
            patches.backward_data(p, conv, last, plan_gemm)
        else:
            (passes.forward if transposed else passes.backward_data)(p, conv, None, plan_gemm)
    if weight_grad:
        conv = geometry.between(x, weight_grad, grad)
        if geometry.is_depthwise:
            depthwise.backward_weight(p, conv, bias_grad if fuses_bias else None, last)
        elif geometry.has_patches:
            patches.backward_weight(p, conv, last, plan_gemm)
        else:
            passes.backward_weight(p, conv, plan_gemm)
