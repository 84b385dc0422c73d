"""Lets Triton 3.3 to 3.5, which vendors' forks are based on, compile kernels that are written for Triton 3.6.

What differs is the frontend, which turns Python into Triton IR: mostly how it evaluates compile-time values.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton._C import libtriton
from triton.compiler import code_generator
from triton.runtime.jit import JITFunction

from flag_gems.runtime.declines import Unsupported
from flag_gems.runtime.devices.stack import triton_release

OPTIONS = ("enable_reflect_ftz",)  # compiler options that these releases lack, and `applied` honours

_Generator: Any = code_generator.CodeGenerator
_Prototype: Any = getattr(code_generator, "ASTFunction", None)  # None in a Triton that is too old
_own_cache_key: Any = inspect.getattr_static(JITFunction, "cache_key")
_being_hashed: set[Callable[..., Any]] = set()


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _wrapped(value: Any) -> Any:
    """The frontend's form of what plain Python returned."""
    if isinstance(value, tuple):
        items = list(map(_wrapped, value))
        return tl.tuple(items, tl.tuple_type([each.type for each in items], getattr(value, "_fields", None)))
    return tl.constexpr(value) if value is None or isinstance(value, (int, float, str)) else value


class ConstexprFunction(JITFunction):
    """Python that runs while a kernel compiles. As a `JITFunction`, its source is part of the kernel's cache key."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*map(_unwrapped, args), **{name: _unwrapped(each) for name, each in kwargs.items()})


@triton.jit
def masked_histogram(x, BINS: tl.constexpr, mask):
    """Triton 3.3's `tl.histogram` takes no mask: masked elements are counted in bin 0, and taken out again."""
    skipped = tl.sum(tl.where(mask, 0, 1), 0)
    return tl.histogram(tl.where(mask, x, 0), BINS) - tl.where(tl.arange(0, BINS) == 0, skipped, 0)


class _Evaluated(ast.expr):
    """Stands for a node that has been visited, so that the base class does not emit its code again."""

    def __init__(self, result: Any) -> None:
        self.result = result


class _Frontend(_Generator):
    def visit__Evaluated(self, node: _Evaluated) -> Any:
        return node.result

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        """Any number of operands, and a compile-time one that decides ends the evaluation."""
        tensors = []
        for operand in node.values:
            value = self.visit(operand)
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) is isinstance(node.op, ast.Or):
                return value

        def combine(left: Any, right: Any) -> Any:
            return _Generator.visit_BoolOp(self, ast.BoolOp(node.op, [_Evaluated(left), _Evaluated(right)]))

        return functools.reduce(combine, tensors) if tensors else value

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not) and not isinstance(operand, tl.tensor):
            return tl.constexpr(not operand)
        return super().visit_UnaryOp(ast.UnaryOp(node.op, _Evaluated(operand)))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, tl.constexpr) and node.attr not in ("value", "type"):
            owner = owner.value
        if isinstance(owner, ModuleType):  # such as `libdevice`, reached through another module
            owner = self.builder.module_map.get(owner.__name__, owner)
        if isinstance(owner, tl.tensor) and isinstance(method := getattr(tl, node.attr, None), JITFunction):
            return functools.partial(method, owner)  # such as x.sum
        if isinstance(owner, tl.tensor):
            return super().visit_Attribute(ast.Attribute(_Evaluated(owner), node.attr, node.ctx))
        return _wrapped(getattr(owner, node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        owner = _unwrapped(self.visit(node.value))
        if isinstance(owner, tuple):
            owner = _wrapped(owner)
        return super().visit_Subscript(ast.Subscript(_Evaluated(owner), node.slice, node.ctx))

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        (loop,) = node.generators
        results = []
        for item in self.visit(loop.iter):
            self.assignTarget(loop.target, item)
            results.append(self.visit(node.elt))
        return tl.tuple(results)

    def visit_For(self, node: ast.For) -> None:
        """A loop that assigns to its own variable would read an undefined value, so it counts in another."""
        name = ast.unparse(node.target)
        names = [each for statement in node.body for each in ast.walk(statement) if isinstance(each, ast.Name)]
        is_assigned = any(each.id == name and isinstance(each.ctx, ast.Store) for each in names)
        if is_assigned and "static_range" not in ast.unparse(node.iter):
            counter = f"{name}.counter"
            first = ast.Assign([node.target], ast.Name(counter, ast.Load()))
            node = ast.For(ast.Name(counter, ast.Store()), node.iter, [first, *node.body], node.orelse)
        super().visit_For(node)

    def assignTarget(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple):  # its elements may be tuples too
            for each, item in zip(target.elts, value, strict=True):
                self.assignTarget(each, item)
        else:
            super().assignTarget(target, value)

    def call_JitFunction(self, function: Any, *rest: Any, **named: Any) -> Any:
        """Triton 3.3 takes functions of the same name in different modules for one."""
        renamed = copy.copy(function)
        renamed.__name__ = f"{function.__module__}.{function.__name__}"
        return super().call_JitFunction(renamed, *rest, **named)

    def visit_Call(self, node: ast.Call) -> Any:
        function, arguments = _unwrapped(self.visit(node.func)), node.args
        if isinstance(function, functools.partial):
            arguments = [*map(_Evaluated, function.args), *arguments]
            function = function.func
        if isinstance(function, ConstexprFunction):
            return tl.constexpr(function(*map(self.visit, arguments), **dict(map(self.visit, node.keywords))))
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            values = list(map(self.visit, arguments))
            if not any(isinstance(each, tl.tensor) for each in values):
                return tl.constexpr((min if node.func.id == "min" else max)(map(_unwrapped, values)))
            arguments = list(map(_Evaluated, values))
        if triton_release() == (3, 3):
            if function is tl.histogram and len(arguments) + len(node.keywords) == 3:
                function = masked_histogram
            elif function is tl.atomic_add:
                pointers = self.visit(arguments[0])
                if pointers.dtype.element_ty == tl.bfloat16:
                    raise Unsupported("an atomic add in bfloat16, which Triton 3.3 lacks")
                arguments = [_Evaluated(pointers), *arguments[1:]]
        return super().visit_Call(ast.Call(_Evaluated(function), arguments, node.keywords))


def _prototype(results: Any, arguments: Any, constants: dict[tuple[int, ...], Any], attributes: Any) -> Any:
    """The type of a constant holds its value, and Triton 3.5 mixes those up where constants are inside tuples."""

    def corrected(kind: Any, path: tuple[int, ...]) -> Any:
        if path in constants:
            return tl.constexpr(constants[path]).type
        if isinstance(kind, tl.tuple_type):
            return tl.tuple_type([corrected(each, (*path, i)) for i, each in enumerate(kind.types)], kind.fields)
        return kind

    return _Prototype(results, [corrected(each, (i,)) for i, each in enumerate(arguments)], constants, attributes)


def _cache_key(function: Any) -> str:
    """A function that calls itself would otherwise be hashed without end."""
    if function.fn in _being_hashed:
        return function.__name__
    _being_hashed.add(function.fn)
    try:
        return _own_cache_key.__get__(function)
    finally:
        _being_hashed.remove(function.fn)


@contextmanager
def applied(options: dict[str, Any]) -> Iterator[None]:
    """For the length of one compilation. Triton makes a generator for each function, by its module's name for it."""
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(code_generator, "CodeGenerator", _Frontend))
        if triton_release() == (3, 5):
            patches.enter_context(mock.patch.object(code_generator, "ASTFunction", _prototype))
        else:
            patches.enter_context(mock.patch.object(JITFunction, "cache_key", property(_cache_key)))
        if triton_release() == (3, 3):  # it takes a called function's `return` for an early one of the caller
            checker = code_generator.ContainsReturnChecker
            patches.enter_context(mock.patch.object(checker, "_visit_function", lambda self, function: False))
        if options.get("enable_reflect_ftz") is False:  # NVIDIA's libdevice would flush denormals, with no such option
            patches.enter_context(mock.patch.object(libtriton.nvidia, "set_nvvm_reflect_ftz", lambda module: None))
        yield
