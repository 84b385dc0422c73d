"""Pointwise ops: a scalar `@triton.jit` function and a promotion rule make a planner for all of an op's overloads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from flag_gems.engines.arguments import DeviceFunction
from flag_gems.engines.elementwise import Casts, map_elements
from flag_gems.engines.layout import broadcast_shape, elementwise_strides
from flag_gems.engines.promotion import Operand, Promotion, result_type
from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.declare import DECLARED, family_of, op, overloads
from flag_gems.runtime.declines import Invalid, Unsupported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INTEGRALS, REAL, compute_type, dtype_name
from flag_gems.runtime.planning.operands import Number, TensorSpec
from flag_gems.runtime.planning.schema import Role, Schema

F = TypeVar("F", bound=Callable[..., Any])

_NO_DIMS = TensorSpec(-1, (), (), torch.bool)


class Applied(NamedTuple):
    """A device function with its inputs, as `map_elements` takes them."""

    fn: DeviceFunction
    inputs: list[Any]
    casts: list[Casts]
    result: torch.dtype


@dataclass(frozen=True)
class Pointwise:
    """A planner that takes the function's arguments: tensors or numbers that broadcast and promote together.

    The function sees them in the common dtype, with the half types widened to float32. If its last parameter is
    `DTYPE: tl.constexpr`, that is the common dtype itself.

    Attributes:
        dtypes: the common dtypes that stock accepts, after any promotion to float.
        parameters: arguments, such as `alpha`, that are converted to the common dtype but take no part in choosing it.
        masks: arguments that broadcast, but do not promote and reach the function as bool.
        exact_numbers: a number keeps float32 precision beside half tensors, as in `x * 0.1`. Otherwise it is rounded
            to the common dtype first, as in `x == 0.1`. Parameters always keep it.
        casts: an in-place or `out=` target may have any dtype that the result casts to safely.
        check: called with the common dtype and the arguments, to decline what stock rejects.
        shortcut: called likewise. It may return a function to use instead, such as a square for a power of 2.
        on_complex: the planner of the calls that have a complex tensor.
    """

    fn: Any
    promotion: Promotion = Promotion.DEFAULT
    dtypes: Sequence[torch.dtype] = REAL
    parameters: Sequence[str] = ()
    masks: Sequence[str] = ()
    exact_numbers: bool = False
    casts: bool = True
    check: Callable[..., None] | None = None
    shortcut: Callable[..., Any] | None = None
    on_complex: Callable[..., TensorSpec] | None = None
    is_parameter: tuple[bool, ...] = field(init=False)
    is_mask: tuple[bool, ...] = field(init=False)

    def __post_init__(self) -> None:
        names = [name for name in self.fn.arg_names if name != "DTYPE"]
        object.__setattr__(self, "is_parameter", tuple(name in self.parameters for name in names))
        object.__setattr__(self, "is_mask", tuple(name in self.masks for name in names))

    @property
    def accepted(self) -> Sequence[torch.dtype]:
        """The dtypes of the inputs."""
        return (*self.dtypes, *INTEGRALS) if self.promotion is Promotion.TO_FLOAT else self.dtypes

    def __call__(self, p: PlanBuilder, *args: Any, strides: Sequence[int] | None = None) -> TensorSpec:
        """`strides` are the result's, for an op that does not take them from its operands in their order."""
        if self.on_complex and any(each.dtype.is_complex for each in args):
            return self.on_complex(p, *args)
        applied = self.apply(p, args)
        operands = [each for each, aside in zip(applied.inputs, self.is_parameter) if not aside]
        out = pointwise_output(p, operands, applied.result, self.casts, strides)
        if out.dtype is not applied.result and torch.float32 not in self.dtypes:
            valid(not out.dtype.is_floating_point, "an op on integers has a float output")  # stock's GPU kernels refuse
        label, results = self.fn.__name__.strip("_"), (applied.result,)
        map_elements(p, applied.fn, (out,), applied.inputs, label=label, casts=applied.casts, results=results)
        return out

    def apply(self, p: PlanBuilder, args: Sequence[Any]) -> Applied:
        inputs = [p.number(each) if type(each) is TensorSpec and each.on_host else each for each in args]
        common = self.common_type(p, inputs)
        fn = (self.shortcut and self.shortcut(common, *inputs)) or self.fn
        passed, casts = self.conversions(inputs, common)
        if fn.arg_names[-1] == "DTYPE":
            passed.append(common)
            casts.append((None, None))
        return Applied(fn, passed, casts, torch.bool if self.promotion is Promotion.TO_BOOL else common)

    def common_type(self, p: PlanBuilder, inputs: Sequence[Any]) -> torch.dtype:
        """The dtype that the inputs promote to, once they have passed every check."""
        roles = list(zip(inputs, self.is_parameter, self.is_mask))
        common = result_type(p, [each for each, aside, is_mask in roles if not aside and not is_mask])
        if self.promotion is Promotion.TO_FLOAT and not common.is_floating_point:
            common = p.setting("default_dtype") if common in REAL else common
        if common not in self.dtypes:
            raise (Invalid if common in REAL else Unsupported)(f"dtype {dtype_name(common)}")
        for each, aside, _ in roles:
            if type(each) is TensorSpec and each.dtype not in REAL and each.dtype is not common:
                raise Unsupported(f"dtype {dtype_name(each.dtype)}")
            if aside and type(each) is Number and not each.fits(compute_type(common)):
                raise Invalid("a number overflows")
        if self.check:
            self.check(common, *inputs)
        return common

    def conversions(self, inputs: Sequence[Any], common: torch.dtype) -> tuple[list[Any], list[Casts]]:
        """The inputs as the kernel takes them, and the casts that it applies to each."""
        compute = compute_type(common)
        passed: list[Any] = []
        casts: list[Casts] = []
        for each, aside, is_mask in zip(inputs, self.is_parameter, self.is_mask):
            is_number = type(each) is not TensorSpec
            passed.append(each.as_float() if type(each) is Number and common.is_floating_point else each)
            is_exact = is_number and (aside or self.exact_numbers)
            casts.append((torch.bool, torch.bool) if is_mask else (None if is_exact else common, compute))
        return passed, casts


def same_dtypes(common: torch.dtype, *inputs: Any) -> None:
    """A `check` for ops that do not promote their tensors."""
    valid(all(each.dtype is common for each in inputs if type(each) is TensorSpec), "the dtypes differ")


def pointwise_output(
    p: PlanBuilder,
    inputs: Sequence[Operand],
    dtype: torch.dtype,
    casts: bool = True,
    strides: Sequence[int] | None = None,
) -> TensorSpec:
    """The result of an elementwise op on `inputs`, with stock's shape and strides. Numbers count as 0-dim."""
    tensors = [each if type(each) is TensorSpec else _NO_DIMS for each in inputs]
    shape = broadcast_shape([each.shape for each in tensors])
    p.elementwise = True
    return p.output(shape, dtype, strides or elementwise_strides(shape, tensors), any_layout=True, casts=casts)


def pointwise_overloads(name: str, arity: int | None = None) -> list[str]:
    """The functional, in-place, `out=` and scalar overloads of an aten op that take `arity` tensors or numbers."""

    def matches(schema: Schema) -> bool:
        roles = schema.roles[: schema.inputs]
        return arity is None or (len(roles) == arity and all(role in (Role.TENSOR, Role.NUMBER) for role in roles))

    return overloads(name, f"__i{name[2:]}" if name.startswith("__") else f"{name}_", where=matches)


POINTWISE: dict[str, Pointwise] = {}  # by aten name, for the foreach ops


def pointwise(
    *names: str, opinfos: Sequence[str] | None = None, declines: str = "", **rule: Any
) -> Callable[[Any], Pointwise]:
    """Declare a jit function as the aten ops `names`, by default its own name. `rule` has the fields of `Pointwise`."""

    def declare(fn: Any) -> Pointwise:
        planner = Pointwise(fn, **rule)
        aten_names = names or (fn.__name__.rstrip("_"),)
        keys = [key for name in aten_names for key in pointwise_overloads(name, len(planner.is_parameter))]
        family = family_of(triton_private.python_function(fn).__module__)
        options: dict[str, Any] = dict(opinfos=opinfos, declines=declines, family=family, checks_own_dtypes=True)
        op(*keys, name=aten_names[0], dtypes=planner.accepted, takes_complex=bool(planner.on_complex), **options)(
            planner
        )
        POINTWISE.update(dict.fromkeys(aten_names, planner))
        return planner

    return declare


def rule(**fields: Any) -> Callable[[Any], Pointwise]:
    """Make a jit function a `Pointwise` that declares no op, for a planner to call."""
    return lambda fn: Pointwise(fn, **fields)


def pointwise_planner(like: Pointwise, name: str | None = None, **options: Any) -> Callable[[F], F]:
    """Declare a planner for those overloads of an aten op that are not declared yet. It calls rules such as `like`."""

    def declare(planner: F) -> F:
        label = name or planner.__name__.rstrip("_")
        keys = [key for key in pointwise_overloads(label) if key not in DECLARED]
        return op(*keys, name=label, dtypes=like.accepted, checks_own_dtypes=True, **options)(planner)

    return declare


def float_function(*names: str, **options: Any) -> Callable[[Any], Pointwise]:
    """`pointwise` for a function of floats, which takes integers and bool as the default dtype."""
    return pointwise(*names, **{"promotion": Promotion.TO_FLOAT, "dtypes": FLOATS, **options})
