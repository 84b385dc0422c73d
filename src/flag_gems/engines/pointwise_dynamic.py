"""A user's scalar function as an op. It becomes a private operator, and so is planned and replayed like any other."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flag_gems.engines.elementwise import Casts, map_elements
from flag_gems.engines.layout import broadcast_shape
from flag_gems.engines.pointwise import pointwise_output
from flag_gems.engines.promotion import result_type
from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.declare import NAMESPACE, op, schema_for
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Number, TensorSpec

_KINDS = ("DEFAULT", "NO_OPMATH", "INT_TO_FLOAT", "ALWAYS_BOOL", "COMPLEX_TO_FLOAT", "BOOL_TO_LONG")
_serial = itertools.count()
_library = torch.library.Library(NAMESPACE, "IMPL")


def _promotion(method: Any, inputs: int) -> tuple[tuple[int, ...], str]:
    """`(0, 1, "DEFAULT")` or `((0, 1), "DEFAULT")` as its positions and its kind."""
    if not isinstance(method, (tuple, list)) or len(method) < 2:
        raise ValueError(f"a promotion method is positions and a kind, such as (0, 1, 'DEFAULT'), not {method!r}")
    kind = getattr(method[-1], "name", method[-1])
    if kind not in _KINDS:
        raise ValueError(f"unknown promotion {kind!r}. Choose from: {', '.join(_KINDS)}")
    positions = tuple(each for part in method[:-1] for each in (part if isinstance(part, (tuple, list)) else [part]))
    if not positions or not all(each.__class__ is int and 0 <= each < inputs for each in positions):
        raise ValueError(f"the promotion method {method!r} must name inputs by positions from 0 to {inputs - 1}")
    return positions, kind


class PointwiseFunction:
    """Call it with the function's inputs by position. `out0=`, `out1=` and so on receive results, in any dtype."""

    def __init__(
        self, fn: Any, is_tensor: Sequence[bool], dtypes: Sequence[type | None], promotion_methods: Sequence[Any]
    ) -> None:
        self.fn = fn
        self.is_tensor = tuple(map(bool, is_tensor))
        self.dtypes = tuple(dtypes)
        self.promotions = [_promotion(each, len(is_tensor)) for each in promotion_methods]
        self._name = fn.__name__
        self._types = tuple(torch.Tensor if each else (float, int, numbers.Real) for each in self.is_tensor)
        self._outs = [f"out{i}" for i in range(len(self.promotions))]
        self._operators: list[Any] = []  # without and with `out` arguments
        functools.update_wrapper(self, triton_private.python_function(fn))

    def __call__(self, *args: Any, **outs: Any) -> Any:
        if len(args) != len(self._types) or not all(map(isinstance, args, self._types)):
            expected = ", ".join("Tensor" if each else "number" for each in self.is_tensor)
            raise TypeError(f"{self._name} takes ({expected}), not ({', '.join(type(a).__name__ for a in args)})")
        functional, into = self._operators or self._declare()
        try:
            return self._call_into(into, args, outs) if outs else functional(*args)
        except NotImplementedError:
            device = get_backend_state().device_name
            if not any(each.device.type == device for each in itertools.compress(args, self.is_tensor)):
                raise ValueError(f"{self._name} runs on {device} tensors") from None
            raise

    def instantiate(self, ndim: int) -> PointwiseFunction:
        """FlagGems has a function for each rank. This one takes any."""
        return self

    def _call_into(self, operator: Any, args: tuple[Any, ...], outs: dict[str, Any]) -> Any:
        for name, value in outs.items():
            if name not in self._outs and value is not None:
                raise TypeError(f"{self._name} takes inputs by position and the keywords {self._outs}, not {name!r}")
            if not isinstance(value, torch.Tensor | None):
                raise TypeError(f"{name} of {self._name} must be a Tensor, not {type(value).__name__}")
        given = [outs.get(name) for name in self._outs]
        made = iter(operator(*args, *given))
        results = tuple(next(made) if each is None else each for each in given)
        return results if len(results) > 1 else results[0]

    def _declare(self) -> list[Any]:
        """On the first call, so that decorating loads nothing."""
        if get_backend_state().vendor is None:
            raise RuntimeError(f"{self._name} needs an accelerator, or GEMS_VENDOR=interpreter")
        overrides = get_overrides()
        with interrupts.deferred(), LOCK:
            if not self._operators:
                name = f"{NAMESPACE}::_pointwise{next(_serial)}"
                if self._name.isascii():
                    name += f"_{self._name.strip('_')}"
                inputs = ", ".join(f"{'Tensor' if each else 'Scalar'} in{i}" for i, each in enumerate(self.is_tensor))
                outs = ", ".join(f"Tensor(a{i}!)? {each}" for i, each in enumerate(self._outs))
                returns = ", ".join(["Tensor"] * len(self._outs))
                schemas = f"{name}({inputs}) -> ({returns})", f"{name}.into({inputs}, {outs}) -> Tensor[]"
                op(*schemas, name=name, checks_own_dtypes=True, listed=False)(self._plan)
                keys = name, f"{name}.into"
                for key in keys:
                    _library.impl(key, torch.library.fallthrough_kernel, "Autograd")
                overrides.install_own()
                self._operators = [schema_for(key).overload for key in keys]
        return self._operators

    def _plan(self, p: PlanBuilder, *arguments: Any) -> Any:
        inputs, given = arguments[: len(self.is_tensor)], arguments[len(self.is_tensor) :]
        tensors = [each for each in inputs if isinstance(each, TensorSpec)]
        shape = broadcast_shape([each.shape for each in tensors])
        outs, made = [], []
        for out, (positions, kind) in itertools.zip_longest(given, self.promotions):
            if out is None:
                out = pointwise_output(p, tensors, _result_type(p, [inputs[i] for i in positions], kind))
                made.append(out)
            else:
                valid(out.shape == shape, f"an output has shape {list(out.shape)}, and the inputs {list(shape)}")
                valid(not out.is_expanded(), "an output's elements overlap")
                p.bump_versions([out])
            outs.append(out)
        p.elementwise = True
        p.interleaved = tuple(
            each for each in (*outs, *tensors) if not each.is_dense()
        )  # as in stock: too hard to tell
        is_double = any(each.dtype is torch.float64 for each in (*tensors, *outs))
        casts: list[Casts] = [
            (None, each.dtype if isinstance(each, TensorSpec) else _number_type(each, wanted, is_double))
            for each, wanted in zip(inputs, self.dtypes)
        ]
        label = self._name.strip("_") if self._name.isascii() else "pointwise"
        map_elements(p, self.fn, outs, inputs, label=label, casts=casts)
        return made if given or len(made) > 1 else made[0]


def _result_type(p: PlanBuilder, operands: list[Any], kind: str) -> torch.dtype:
    if kind == "ALWAYS_BOOL":
        return torch.bool
    common = result_type(p, operands)
    if kind == "INT_TO_FLOAT" and not common.is_floating_point:
        return p.setting("default_dtype")
    return torch.int64 if kind == "BOOL_TO_LONG" and common is torch.bool else common


def _number_type(number: Number, wanted: type | None, is_double: bool) -> torch.dtype:
    """As Triton types an argument, except that a float keeps its precision beside float64 tensors."""
    if wanted is float or (wanted is None and number.is_float):
        return torch.float64 if is_double else torch.float32
    if wanted is bool or (wanted is None and number.dtype is torch.bool):
        return torch.bool
    return torch.int32 if number.within(-(2**31), 2**31 - 1) else torch.int64


def pointwise_dynamic(
    f: Any = None,
    *,
    num_inputs: int | None = None,
    is_tensor: Sequence[bool] | None = None,
    dtypes: Sequence[type | None] | None = None,
    num_outputs: int | None = None,
    promotion_methods: Sequence[Any] | None = None,
    config: Any = None,
) -> PointwiseFunction | Callable[[Any], PointwiseFunction]:
    """Give a scalar `@triton.jit` function broadcasting, type promotion and strides. It needs no `enable()`.

    The function sees each tensor in its own dtype. Results have no gradient: wrap it in a `torch.autograd.Function`.

    Args:
        is_tensor: for each input, whether it is a tensor or a number. By default all are tensors.
        dtypes: for each input, None, or the type that a number is converted to: `float`, `int` or `bool`.
        promotion_methods: for each result, the inputs that decide its dtype and how, such as `(0, 1, "DEFAULT")`.
            The kinds are those of PyTorch's `ELEMENTWISE_TYPE_PROMOTION_KIND`.
        num_inputs, num_outputs: checked if given.
        config: ignored. Block sizes come from the tuning data.
    """

    def decorate(fn: Any) -> PointwiseFunction:
        if not hasattr(fn, "arg_names"):
            raise TypeError(f"pointwise_dynamic goes above @triton.jit, and cannot decorate {fn!r}")
        count = len(fn.arg_names)
        flags = [True] * count if is_tensor is None else is_tensor
        types = [None] * count if dtypes is None else dtypes
        for what, length in (("num_inputs", num_inputs), ("is_tensor", len(flags)), ("dtypes", len(types))):
            if length not in (None, count):
                raise ValueError(f"{what} counts {length} inputs, but {fn.__name__} has {count}")
        if not any(flags):
            raise ValueError(f"{fn.__name__} needs at least one tensor input")
        if any(each not in (None, float, int, bool) for each, flag in zip(types, flags) if not flag):
            raise ValueError(f"the dtype of a number is None, float, int or bool, unlike some of {types!r}")
        if not promotion_methods or num_outputs not in (None, len(promotion_methods)):
            raise ValueError("promotion_methods needs one entry for each output, such as [(0, 1, 'DEFAULT')]")
        return PointwiseFunction(fn, flags, types, promotion_methods)

    return decorate if f is None else decorate(f)
