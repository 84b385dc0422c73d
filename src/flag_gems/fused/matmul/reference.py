"""The fused matmul in plain PyTorch."""

from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened


def matmul_bias_relu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    if not a.dtype == b.dtype == bias.dtype:
        raise RuntimeError("the operands' dtypes differ")
    return widened(bias).addmm(widened(a), widened(b)).relu().to(a.dtype)
