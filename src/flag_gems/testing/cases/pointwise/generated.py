"""Cases that follow from a pointwise declaration. The layouts, which all such ops share, are tried on a few."""

from __future__ import annotations

import functools
from typing import Any

import torch

from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.declare import DECLARATIONS, schema_for
from flag_gems.runtime.planning.schema import Role
from flag_gems.testing.hooks import Cases, cases

_DIVIDE = {"div", "floor_divide", "fmod", "remainder", "gcd", "lcm"}
_OWN_CASES = {"glu_backward", "log_sigmoid_backward", "_masked_scale", "_add_relu"}
_OVERFLOW_MIDWAY = {"addcdiv", "addcmul", "lerp", "gelu_backward"}  # or not, by the order of the products
# At a NaN input, stock's vectorised CPU kernels take another branch than its GPU kernels.
_NAN_BY_DEVICE = {"elu_backward", "hardshrink_backward", "hardswish_backward", "hardtanh_backward", "logit_backward"}


def _fill(key: str, tensors: list[torch.Tensor], number: Any) -> AtenCall:
    """A call of a functional overload, with `tensors` in turn, `number` for each scalar, and otherwise defaults."""
    schema, remaining = schema_for(key), iter(tensors)
    plain = {"int": 2, "bool": False}
    values = [plain.get(kind) if default is None else default for kind, default in zip(schema.types, schema.defaults)]
    arguments = [
        next(remaining) if role is Role.TENSOR else number if role is Role.NUMBER else value
        for role, value in zip(schema.roles, values)
    ]
    return AtenCall(key, tuple(arguments))


def special_pairs(t: Tensors, name: str) -> list[torch.Tensor]:
    """Every two edge cases on which the op has one right answer."""
    left = right = t.special()
    if "polynomial" in name:  # its time grows with the degree
        left, right = left[left.double().abs() < 8], right[right.double().abs() < 8]
    elif not t.dtype.is_floating_point:
        if name in _DIVIDE:  # the others trap on a CPU
            left, right = left[1:], right[right != 0]
    elif name in ("fmod", "remainder") and t.on_cpu:  # stock's CPU kernel gives NaN where the quotient overflows
        right = right[(right.abs() >= 1) | (right == 0) | right.isnan()]
    elif name in _OVERFLOW_MIDWAY:
        left = right = left[left.abs() != torch.finfo(t.dtype).max]
    elif name in _NAN_BY_DEVICE and t.on_cpu:
        right = right[~right.isnan()]
    return [each.flatten() for each in torch.meshgrid(left, right, indexing="ij")]


def generated_cases(name: str, keys: tuple[str, ...], t: Tensors) -> Cases:
    number = 0.75 if t.dtype.is_floating_point else True if t.dtype is torch.bool else 3
    counts = {key: schema_for(key).roles.count(Role.TENSOR) for key in keys if not schema_for(key).written}

    def draw(count: int, *shape: int) -> list[torch.Tensor]:
        tensors = [t(*shape) for _ in range(count)]
        return [each.masked_fill(each == 0, 1) for each in tensors] if name in _DIVIDE else tensors

    for key, count in counts.items():
        yield _fill(key, draw(count, 5, 8), number)
        if count == max(counts.values()):
            special = [t.special()] if count == 1 else special_pairs(t, name)
            if "bessel" in name and not t.dtype.is_floating_point:  # stock loses the phase of a huge argument
                special = [each[each.double().abs() < 1000] for each in special]
            # Repeated to a multiple of 8, which shares its compiled kernel with the case above.
            special = [each.repeat(8)[: -(-len(each) // 8) * 8] for each in special]
            yield _fill(key, [*special, *draw(count, len(special[0]))], number)


for _each in DECLARATIONS:
    if _each.family == "pointwise" and _each.name not in _OWN_CASES:
        cases(_each.name)(functools.partial(generated_cases, _each.name, _each.keys))


@cases("add")
def layouts(t: Tensors) -> Cases:
    add = functools.partial(call, "add.Tensor")
    yield add(t(2051), t(2051))
    yield add(t(136, 144), t(144))
    yield add(t(137, 141), t(137, 1))
    yield add(t(130, 150), t(150, 130).t())
    yield add(t(3, 9, 700).transpose(1, 2), t(3, 700, 9))
    yield add(t(2, 33, 4, 64).transpose(1, 2), t(2, 1, 33, 64))
    yield add(t(2, 3, 2, 5, 2, 7).permute(4, 2, 0, 5, 1, 3), t(7, 1, 5))
    yield add(t(150, 300)[:, ::2], t(150, 160)[:, 5:155])
    yield add(t(4, 8, 5, 6).contiguous(memory_format=torch.channels_last), t(8, 1, 1))
    yield add(t.unaligned(3000), t(3000))
    yield add(t(1).expand(3000), t())
    yield add(t(0, 3), t(3))
    yield add(t(7), t().cpu())
    yield add(t().cpu(), t(7))
    yield call("add_.Tensor", t(150, 130).t(), t(130, 150))
    yield call("add.out", t(3, 4), t(4), out=t.of(torch.float64)(0))


@cases("add", "mul")
def promotion(t: Tensors) -> Cases:
    for key in ("add.Tensor", "mul.Tensor"):
        for other in (True, 1, 16, 5, -3, 2**40, 0.1, 70000.0, t.of(torch.int32)(6), t.of(torch.float64)()):
            yield call(key, t(6), other)
        yield call(key, t(), t.of(torch.float16)(6))
        yield call(key, t(6), 2j).but(declined=True)


@cases("add")
def misuse(t: Tensors) -> Cases:
    x = t(12)
    yield call("add_.Tensor", x, x)
    yield call("add_.Tensor", x[:8], x[4:])
    yield call("add_.Tensor", x[:1].expand(12), x)
    yield call("add_.Tensor", x[:1], x)
    yield call("add_.Tensor", t.of(torch.int32)(12), t.of(torch.float32)(12))
    yield call("add.out", x, x, out=t(5)).but(declined=True)
    yield call("add.Tensor", t(3), t(4))
