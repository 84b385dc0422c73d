"""What lies between an expert's two matmuls:

    activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + offset)

SwiGLU has no limit, an alpha of 1 and no offset. gpt-oss uses all three.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flag_gems.fused.activation.clamps import is_unclamped
from flag_gems.fused.activation.gated import activate, activation_code
from flag_gems.fused.activation.reference import ACTIVATIONS
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dispatch.reference import widened
from flag_gems.runtime.planning.operands import Number
from flag_gems.runtime.planning.variants import Constant, constant

# How the first matmul's result holds gate and up. Under "same" each element is both, so ReLU gives its square.
PACKINGS = ("gate_first", "up_first", "interleaved", "same")
GATE_FIRST, UP_FIRST, INTERLEAVED, SAME = map(tl.constexpr, range(4))
SCHEMA = "str activation, str packing, float? limit, float alpha, float offset, bool limits_activation"


class Gate(NamedTuple):
    """The last arguments of an op, as in SCHEMA."""

    activation: str = "silu"
    packing: str = "gate_first"
    limit: float | None = None
    alpha: float = 1.0
    offset: float = 0.0
    limits_activation: bool = False  # the limit applies to the activation's result, and not to its input

    @property
    def parts(self) -> int:
        """The first matmul's columns for each one that the second reads."""
        return 1 if self.packing == "same" else 2

    def split(self, gate_up: Tensor) -> tuple[Tensor, ...]:
        if self.packing == "interleaved":
            return gate_up.unflatten(-1, (gate_up.shape[-1] // 2, 2)).unbind(-1)
        parts = gate_up.unflatten(-1, (self.parts, gate_up.shape[-1] // self.parts)).unbind(-2)
        return parts[::-1] if self.packing == "up_first" else (parts[0], parts[-1])

    def apply(self, gate_up: Tensor) -> Tensor:
        if self.activation not in ACTIVATIONS or self.packing not in PACKINGS or not self.alpha:
            raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}, and alpha not 0, but got {self}")
        (gate, up), limit = self.split(widened(gate_up)), self.limit
        gate = gate if limit is None or self.limits_activation else gate.clamp(max=limit)
        value = ACTIVATIONS[self.activation](gate * self.alpha) / self.alpha
        value = value.clamp(max=limit) if limit is not None and self.limits_activation else value
        return (value * ((up if limit is None else up.clamp(-limit, limit)) + self.offset)).to(gate_up.dtype)


GPT_OSS = Gate("silu", "interleaved", limit=7.0, alpha=1.702, offset=1.0)


class GateCode(NamedTuple):
    """A kernel argument. A model has one or two gates, so each is compiled in."""

    ACTIVATION: Constant
    PACKING: Constant
    LIMITS_INPUT: Constant
    LIMITS_ACTIVATION: Constant
    LIMIT: Constant
    ALPHA: Constant
    OFFSET: Constant


def gate_of(arguments: Sequence[Any]) -> Gate:
    """From a planner's arguments."""
    gate = Gate(*[each.value if isinstance(each, Number) else each for each in arguments])
    valid(gate.packing in PACKINGS and gate.alpha != 0, "the packing is unknown, or alpha is 0")
    return gate


def gate_code(gate: Gate) -> GateCode:
    is_limited = gate.limit is not None
    limits = (is_limited and not gate.limits_activation, is_limited and gate.limits_activation)
    numbers = map(float, (gate.limit or 0, gate.alpha, gate.offset))
    return GateCode(activation_code(gate.activation), *map(constant, (PACKINGS.index(gate.packing), *limits, *numbers)))


@triton.jit
def apply_gate(gate, up, code):
    """The result, and its derivatives by gate and by up. The compiler drops what is not used."""
    ACTIVATION: tl.constexpr = code.ACTIVATION
    ALPHA: tl.constexpr = code.ALPHA
    limit: tl.constexpr = code.LIMIT
    value, slope = activate((tl.where(gate > limit, limit, gate) if code.LIMITS_INPUT else gate) * ALPHA, ACTIVATION)
    value *= 1.0 / ALPHA
    if code.LIMITS_INPUT:
        slope = tl.where(is_unclamped(gate, limit), slope, 0.0)
    if code.LIMITS_ACTIVATION:
        value, slope = tl.where(value > limit, limit, value), tl.where(is_unclamped(value, limit), slope, 0.0)
    by_up = value
    if code.LIMITS_INPUT or code.LIMITS_ACTIVATION:
        by_up = tl.where(is_unclamped(tl.abs(up), limit), value, 0.0)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if code.OFFSET != 0:
        up += code.OFFSET
    return value * up, slope * up, by_up
