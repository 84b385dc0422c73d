"""The scaled softmax in plain PyTorch."""

from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened


def scaled_softmax(x: Tensor, scale: float) -> Tensor:
    return (widened(x) * scale).softmax(-1).to(x.dtype)


def scaled_softmax_backward(grad: Tensor, y: Tensor, scale: float) -> Tensor:
    wide_grad, wide_y = widened(grad), widened(y)
    return (scale * wide_y * (wide_grad - (wide_grad * wide_y).sum(-1, keepdim=True))).to(y.dtype)
