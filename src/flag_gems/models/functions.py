"""Reads which names a Python function uses, and makes copies of it that see other globals."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from flag_gems.runtime.adapters.torch_private import constant_for_compiler

Function = Callable[..., Any]


@functools.lru_cache(64)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Those of nested functions and comprehensions too."""
    found: list[dis.Instruction] = []
    for each in dis.get_instructions(code):
        found += instructions(each.argval) if isinstance(each.argval, CodeType) else [each]
    return tuple(found)


@functools.lru_cache(4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.argval for each in instructions(code) if each.opname == "LOAD_GLOBAL"))


@functools.lru_cache(4096)
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*[_names(each) for each in code.co_consts if isinstance(each, CodeType)])


@functools.lru_cache(4096)
def _stores_globals(code: CodeType) -> bool:
    return any(each.opname == "STORE_GLOBAL" for each in instructions(code))


def required_arguments(function: Any) -> int:
    """The number of positional ones, with `self`."""
    inner = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(inner, FunctionType):
        return 0
    return inner.__code__.co_argcount - len(inner.__defaults__ or ()) - inspect.ismethod(function)


def entry_of(cls: type) -> str:
    """The method that a call runs. diffusers keeps attention's code in processors, which are no modules."""
    return "forward" if issubclass(cls, nn.Module) else "__call__"


def methods_used(cls: type) -> dict[str, Any]:
    """The class's `forward`, and the methods that it may call, apart from those of `nn.Module`."""
    found, waiting = {}, [entry_of(cls)]
    members = {name for base in cls.__mro__ if base not in (nn.Module, object) for name in vars(base)}
    for name in waiting:
        method = getattr(cls, name, None)
        if name in found or type(method) is not FunctionType or method is getattr(nn.Module, name, None):
            continue
        if type(inner := inspect.unwrap(method)) is FunctionType and inspect.getattr_static(cls, name) is method:
            found[name] = method
            waiting += sorted(name for name in _names(inner.__code__) if name in members)
    return found


def globals_of(function: Any) -> dict[str, Any]:
    inner = inspect.unwrap(function)
    return {name: inner.__globals__[name] for name in global_names(inner.__code__) if name in inner.__globals__}


def copy_of(function: Any, code: CodeType, scope: dict[str, Any], closure: tuple[CellType, ...] | None) -> Any:
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    return copy


def _holds(cell: CellType, value: Any) -> bool:
    return cell != CellType() and cell.cell_contents is value


def can_edit(function: Any) -> bool:
    """Whether each decorator round it is a plain closure, which can be copied to wrap another function."""
    if type(function) is not FunctionType:
        return False
    if not hasattr(function, "__wrapped__"):
        return not _stores_globals(function.__code__)
    inner = function.__wrapped__
    return any(_holds(cell, inner) for cell in function.__closure__ or ()) and can_edit(inner)


def edited(function: Any, edit: Function) -> Any:
    """`edit(function)`, inside copies of the function's decorators. It needs `can_edit`."""
    if not hasattr(function, "__wrapped__"):
        return edit(function)
    inner = edited(function.__wrapped__, edit)
    closure = tuple([CellType(inner) if _holds(cell, function.__wrapped__) else cell for cell in function.__closure__])
    copy = copy_of(function, function.__code__, function.__globals__, closure)
    vars(copy).update(vars(function), __wrapped__=inner)
    return copy


def with_own_code(function: Any) -> Any:
    """`torch.compile` limits the variants of a code object, so closures for different classes must not share one."""
    function.__code__ = function.__code__.replace()
    return function


def with_globals(function: Any, makers: Mapping[str, Function]) -> Any:
    """A copy that sees `make(value)` for each of these globals. It follows later assignments to any global."""
    home, seen = function.__globals__, globals_of(function)
    swapped = {name: (seen[name], make(seen[name])) for name, make in makers.items() if name in seen}
    # With a `__name__`, torch.compile would look for these globals in the module of that name.
    scope = {name: value for name, value in home.items() if name != "__name__"}
    scope.update({name: ours for name, (_, ours) in swapped.items()})
    copy = copy_of(function, function.__code__.replace(), scope, function.__closure__)

    @constant_for_compiler
    def follow() -> bool:
        for name, value in seen.items():
            if home.get(name, value) is not value:
                now = seen[name] = home[name]
                scope[name] = swapped[name][1] if name in swapped and swapped[name][0] is now else now
        return True

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        follow()
        return copy(*args, **kwargs)

    return with_own_code(call)
