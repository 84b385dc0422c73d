"""Binary cross-entropy, of probabilities or of logits."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flag_gems.engines import maths
from flag_gems.engines.elementwise import map_elements
from flag_gems.engines.layout import elementwise_strides, like_strides
from flag_gems.ops.loss.modes import NONE, elementwise_loss, gradient_scale
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, compute_type
from flag_gems.runtime.planning.operands import TensorSpec

_DECLARED: dict[str, Any] = dict(
    dtypes=FLOATS,
    opinfos=["nn.functional.binary_cross_entropy"],
    declines="a target or an output that lacks the input's shape",
)


@triton.jit(debug=True)
def _entropy(x, target):
    tl.device_assert((x >= 0) & (x <= 1), "binary_cross_entropy: an input is not between 0 and 1")
    tl.device_assert((target >= 0) & (target <= 1), "binary_cross_entropy: a target is not between 0 and 1")
    return (target - 1) * tl.maximum(maths.libdevice.log1p(-x), -100) - target * tl.maximum(tl.log(x), -100)


@triton.jit(debug=True)
def _weighted_entropy(x, target, weight):
    return _entropy(x, target) * weight


@triton.jit
def _slope(grad, x, target, weight, scale, least):
    return maths.divide(grad * (x - target), tl.maximum((1 - x) * x, least)) * weight * scale


@triton.jit
def _biased_logit_entropy(x, target, positive_weight):
    log_sigmoid = maths.minimum(x, tl.zeros_like(x)) - maths.libdevice.log1p(maths.libdevice.exp(-tl.abs(x)))
    return (1 - target) * x - ((positive_weight - 1) * target + 1) * log_sigmoid


@triton.jit
def _logit_entropy(x, target):
    return _biased_logit_entropy(x, target, 1)


@triton.jit
def _weighted_logit_entropy(x, target, weight):
    return _logit_entropy(x, target) * weight


@triton.jit
def _weighted_biased_logit_entropy(x, target, weight, positive_weight):
    return _biased_logit_entropy(x, target, positive_weight) * weight


_LOGIT_ENTROPIES = {  # by whether there is a weight, and a weight for positives
    (False, False): _logit_entropy,
    (True, False): _weighted_logit_entropy,
    (False, True): _biased_logit_entropy,
    (True, True): _weighted_biased_logit_entropy,
}


def _check(p: PlanBuilder, x: TensorSpec, target: TensorSpec, any_output: bool = False) -> None:
    valid(target.dtype is x.dtype, "the operands' dtypes differ")
    supported(target.shape == x.shape, "a target of another shape")
    # Stock writes the unreduced loss to `out=` without resizing it, and fails where it then applies a weight.
    valid(any_output or (p.destination() or x).shape == x.shape, "the output lacks the input's shape")


@op("binary_cross_entropy", "binary_cross_entropy.out", **_DECLARED)
def binary_cross_entropy(
    p: PlanBuilder, x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: int
) -> TensorSpec:
    _check(p, x, target, any_output=reduction != NONE and weight is None)
    ins = (x, target, weight.expand(x.shape)) if weight else (x, target)
    fn = _weighted_entropy if weight else _entropy
    return elementwise_loss(p, fn, ins, x.dtype, like_strides(x), reduction, asserts=True)


@op("binary_cross_entropy_backward", "binary_cross_entropy_backward.grad_input", **_DECLARED)
def binary_cross_entropy_backward(
    p: PlanBuilder, grad: TensorSpec, x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: int
) -> TensorSpec:
    _check(p, x, target)
    valid(grad.dtype is x.dtype, "the operands' dtypes differ")
    p.elementwise = True
    out = p.output(x.shape, x.dtype, like_strides(x), any_layout=True)
    least = 9.999999960041972e-13  # 1e-12 as a float32, which stock uses for float64 too
    ins = (grad, x, target, weight or 1.0, gradient_scale(x, reduction), least)
    casts = [(None, compute_type(x.dtype))] * len(ins)
    map_elements(p, _slope, (out,), ins, label="binary_cross_entropy_backward", casts=casts)
    return out


@op(
    "binary_cross_entropy_with_logits",
    dtypes=FLOATS,
    opinfos=["nn.functional.binary_cross_entropy_with_logits"],
    declines="a target of another shape",
)
def binary_cross_entropy_with_logits(
    p: PlanBuilder,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    positive_weight: TensorSpec | None,
    reduction: int,
) -> TensorSpec:
    """The result has the target's dtype and layout."""
    valid(target.dtype in FLOATS, "the target must have a floating-point dtype")
    supported(x.shape == target.shape, "a target of another shape")
    ins = [each.expand(target.shape) for each in (x, target, weight, positive_weight) if each]
    fn = _LOGIT_ENTROPIES[weight is not None, positive_weight is not None]
    return elementwise_loss(p, fn, ins, target.dtype, elementwise_strides(target.shape, (target,)), reduction)
