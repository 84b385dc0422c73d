"""Direct calls to which FlagGems gives other arguments than aten does, or that aten cannot run on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops import direct
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.dispatch.direct import on_our_kernels

Maybe = Tensor | None
Sizes = int | Sequence[int]


def _composite(function: Callable[..., Any]) -> Callable[..., Any]:
    call = functools.partial(on_our_kernels, function.__name__, function)
    return direct(function.__name__)(functools.wraps(function)(call))


@_composite
def instance_norm(
    input: Tensor, weight: Maybe = None, bias: Maybe = None, running_mean: Maybe = None, running_var: Maybe = None,
    use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5, cudnn_enable: bool = False,
) -> Tensor:  # fmt: skip
    statistics = (running_mean, running_var, use_input_stats, momentum)
    return torch.instance_norm(input, weight, bias, *statistics, eps, False)  # cuDNN's kernel is not ours


@_composite
def _batch_norm_no_update(
    input: Tensor, weight: Maybe, bias: Maybe, running_mean: Maybe, running_var: Maybe, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """Aten's calls the CPU's kernel on any device. The last result is cuDNN's reserve, which is empty."""
    results = torch.native_batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)
    return *results, input.new_empty(0, dtype=torch.uint8)


@_composite
def alpha_dropout(input: Tensor, p: float = 0.5, train: bool = True) -> Tensor:
    return torch.alpha_dropout(input, p, train)


@_composite
def _conv_depthwise2d(
    input: Tensor, weight: Tensor, kernel_size: Sizes, bias: Maybe, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Tensor:
    return torch.conv2d(input, weight, bias, stride, padding, dilation, input.shape[-3])


@_composite
def _resize_output_(input: Tensor, size: Sequence[int], device: torch.device | str) -> Tensor:
    if torch.device(device).type != input.device.type:
        raise RuntimeError(f"expected a tensor on {device}, but it is on {input.device}")
    return input.resize_(size)


@_composite
def _resize_output(input: Tensor, size: Sequence[int], device: torch.device | str) -> Tensor:
    return input.to(device, copy=True, memory_format=torch.contiguous_format).resize_(size)


@_composite
def _make_dep_token(*, device: torch.device | str | None = None, **options: Any) -> Tensor:
    return torch.empty((), device=device or get_backend_state().device_name, **options)


@_composite
def _functional_assert_async(input: Tensor, assert_msg: str, dep_token: Tensor) -> Tensor:
    torch.ops.aten._assert_async(input, assert_msg)
    return dep_token.clone()


@_composite
def choose_qparams_optimized(
    input: Tensor, numel: int, n_bins: int, ratio: float, bit_width: int
) -> tuple[Tensor, ...]:
    """On a copy on the host: aten reads the input there whatever its device, which would crash the process."""
    ends = torch.choose_qparams_optimized(input.cpu(), numel, n_bins, ratio, bit_width)
    return tuple(each.to(input.device) for each in ends)


@_composite
def zero_out(input: Tensor, out: Maybe = None) -> Tensor:
    return (input if out is None else out).zero_()


@_composite
def linear_backward(
    input: Tensor, grad_output: Tensor, weight: Tensor, output_mask: Sequence[bool]
) -> tuple[Maybe, Maybe, Maybe]:
    """The gradients of the input, the weight and the bias, or None where `output_mask` is false."""
    rows = input.shape[:-1].numel()
    grad = grad_output.reshape(rows, weight.shape[0])
    return (
        grad_output @ weight if output_mask[0] else None,
        grad.t() @ input.reshape(rows, weight.shape[1]) if output_mask[1] else None,
        grad.sum(0) if output_mask[2] else None,
    )


@_composite
def max_pool2d_backward(
    grad_output: Tensor, input: Tensor, indices: Tensor, kernel_size: Sizes, stride: Sizes | None = None,
    padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    window = (kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad_output, input, *window, indices)


@_composite
def max_pool3d_backward(
    grad_output: Tensor, input: Tensor, indices: Tensor, kernel_size: Sizes, stride: Sizes | None = None,
    padding: Sizes = 0, dilation: Sizes = 1, ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    window = (kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    return torch.ops.aten.max_pool3d_with_indices_backward(grad_output, input, *window, indices)
