"""Runs a module's own `forward` on stand-ins for one real call of a decoding step, to see how it joins its children.

The stand-ins have the real dtype and hold small random integers, and the code may only move, negate, add and multiply
them. Its results are then polynomials that are computed exactly, so equality with a formula shows that it is that
formula. The module's attributes are the real ones: a verdict holds until one of them changes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.models.functions import can_edit, edited, globals_of, with_globals
from flag_gems.models.patching import original_class
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.runtime.adapters.torch_private import TorchDispatchMode, key_of, shallow_copy, tree_leaves

_ARITHMETIC = frozenset({"add.Tensor", "add_.Tensor", "sub.Tensor", "mul.Tensor", "neg"})
_COPIES = frozenset({"cat", "stack", "clone", "repeat", "_to_copy", "_unsafe_view"})
_LARGEST = 11  # a * b + c * d is then at most 256, which bfloat16 holds exactly
CONSTANTS = (bool, int, float, str, type(None))


class Call(NamedTuple):
    """Of a child. `args` and `result` are copies, which later in-place ops leave alone."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor
    by_name: bool  # the input was passed as `hidden_states`

    def takes(self, x: Tensor) -> bool:
        """Whether `x` is its only argument, whatever the shape."""
        return len(self.args) == 1 and not self.kwargs and same(self.args[0], x)


def cache_name(kwargs: dict[str, Any]) -> str:
    """The argument that holds the step's cache, or "". Its name differs between modules and releases."""
    return next((name for name, each in kwargs.items() if hasattr(each, "gems_layer")), "")


def same(a: Any, b: Tensor) -> bool:
    return isinstance(a, Tensor) and a.dtype is b.dtype and torch.equal(a.flatten(), b.flatten())


def expect(condition: Any, reason: str) -> None:
    if not condition:
        raise Unrecognised(reason)


@functools.cache
def _integers(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-_LARGEST, _LARGEST + 1, (count,), generator=generator, dtype=torch.int8)


class Probe(TorchDispatchMode):
    """Use it inside `isolated`. `calls` are those of the module's children."""

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.module, self.dtype, self.calls = module, x.dtype, list[Call]()
        self._known: dict[int, Tensor] = {}
        self.sigmoids: list[Call] | None = None  # if it is a list, a sigmoid is answered like a child
        self._used, self._is_paused = 0, False
        self.x = self.random((min(len(x), 3), *x.shape[1:]))

    def random(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        first, self._used = self._used, self._used + math.prod(shape)
        return (
            _integers(max(2**18, 1 << self._used.bit_length()))[first : self._used].view(shape).to(dtype or self.dtype)
        )

    def given(self, x: Tensor) -> Tensor:
        """A copy of `x` that the module's code may compute with."""
        copy = x.clone()
        self._known[id(copy)] = copy
        return copy

    def unwatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, for the module's code to call."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._is_paused = True
            try:
                return function(*args, **kwargs)
            finally:
                self._is_paused = False

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        key, operands = key_of(func), tree_leaves((args, kwargs))
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if key == "sigmoid" and self.sigmoids is not None and id(args[0]) in self._known:
            self.sigmoids.append(Call(key, (args[0].clone(),), {}, self.random(args[0].shape, args[0].dtype), False))
            return self.given(self.sigmoids[-1].result)
        expect(key in _ARITHMETIC or key in _COPIES or func.is_view, f"it uses {key}")
        expect(all(id(each) in self._known for each in tensors), f"it uses {key} on a weight, a mask or a position")
        if key in _ARITHMETIC:
            numbers = [each for each in operands if not isinstance(each, Tensor)]
            expect(all(each == 1 for each in numbers), "it scales or shifts by a constant")
        result = func(*args, **kwargs)
        for each in tree_leaves(result):
            expect(each.dtype in (self.dtype, torch.float32), f"it rounds to {each.dtype}")
            self._known[id(each)] = each
        return result

    def _answer(self, name: str, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        expect(isinstance(x, Tensor) and id(x) in self._known, f"it gives {name} none of its own values")
        assert x is not None
        width = getattr(child, "out_features", None) or getattr(child, "nf", None) or x.shape[-1]
        result = self.random((*x.shape[:-1], width), x.dtype)
        others = {key: value for key, value in kwargs.items() if value is not x}
        self.calls.append(Call(name, (x.clone(), *args[1:]), others, result, not args))
        is_attention = cache_name(kwargs) and not hasattr(child, "A_log")  # a recurrent layer returns no pair
        return (self.given(result), None) if is_attention else self.given(result)

    def run(self, kwargs: dict[str, Any], swaps: dict[str, Any]) -> Any:
        """The result of `forward`, which sees `swaps` for those globals. It cannot compute with other tensors."""
        for name, value in kwargs.items():
            is_tensor = all(isinstance(each, Tensor) for each in (value if type(value) is tuple else [value]))
            expect(
                is_tensor or isinstance(value, (*CONSTANTS, Mapping)) or hasattr(value, "gems_layer"),
                f"it is passed {name}",
            )
        forward = original_class(self.module).forward
        if swaps:
            expect(can_edit(forward) and swaps.keys() <= globals_of(forward).keys(), f"it does not use {min(swaps)}")
            makers = {name: lambda _, value=value: value for name, value in swaps.items()}
            forward = edited(forward, functools.partial(with_globals, makers=makers))
        children = {}
        for name, child in self.module.named_children():
            is_idle = type(child) is nn.Identity or (type(child) is nn.Dropout and not child.training)
            children[name] = shallow_copy(
                child, {}, None if is_idle else self.unwatched(functools.partial(self._answer, name, child))
            )
        stand_in = shallow_copy(self.module, children)
        object.__setattr__(stand_in, "__class__", original_class(self.module))
        attributes, x = dict(vars(stand_in)), self.given(self.x)
        try:
            with torch.no_grad(), self:
                result = forward(stand_in, x, **kwargs)
        except Exception as error:  # the code is anyone's, and the stand-ins may not suit it
            raise Unrecognised(f"tracing it raised {type(error).__name__}") from error
        expect(list(map(id, attributes.values())) == list(map(id, vars(stand_in).values())), "it sets an attribute")
        return result
