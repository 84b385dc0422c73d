"""Finds RoPE that a method writes out, and moves it into a function, which is then recognised like any other.

    q = q * cos + rotate_half(q) * sin                        ->  q = rope(q, cos, sin)
    a, b = x.chunk(2, -1); y = cat([a * c - b * s, ...], -1)  ->  y = rope(x, c, s)
    q, k = self.rotate(q, k, cos, sin)                        ->  q, k = rope(q, k, cos, sin)

The function holds the same code, and runs for every call that the kernel does not take.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from flag_gems.models.functions import Function, globals_of, instructions
from flag_gems.models.recognition.rotations import JOINING, Rotation, rotation_of
from flag_gems.models.recognition.words import words_of
from flag_gems.models.source import rebuilt, tree_of
from flag_gems.models.syntax import LAZY, is_pure, replace, statement_of, stores, uses

_MOST_STATEMENTS = 6  # before the one that has the result


@dataclass(frozen=True)
class InlineRotations:
    """An edit of a method of this class. `fuse` gives what to call in place of a function that is a rotation."""

    owner: type
    fuse: Function

    def __call__(self, method: Any) -> Any:
        return _edited(method, self)

    def change(self, method: Any) -> bool:
        return self(inner := inspect.unwrap(method)) is not inner


def _selfless(owner: type, name: str) -> tuple[Any, bool] | None:
    """The function of a method that does not use `self`, and whether it takes one."""
    member = inspect.getattr_static(owner, name, None)
    function = member.__func__ if isinstance(member, staticmethod) else member
    if type(function) is not FunctionType or member is not function:
        return (function, False) if type(function) is FunctionType else None
    code = function.__code__
    names = [each.argrepr for each in instructions(code)]  # one instruction may load two variables
    is_used = not code.co_argcount or re.search(rf"\b({code.co_varnames[0]}|super)\b", " ".join(names))
    return None if is_used else (function, True)


def _is_still(method: Any, function: Function) -> bool:
    return getattr(method, "__func__", method) is function


def _may_rotate(method: Any, owner: type) -> bool:
    """A quick look, which spares reading the source of most methods."""
    own = [found[0] for name in method.__code__.co_names if (found := _selfless(owner, name))]
    called = [each for each in (method, *own, *globals_of(method).values()) if type(each) is FunctionType]
    called += [each for function in own for each in globals_of(function).values() if type(each) is FunctionType]
    return any(words_of(each.__code__) & JOINING for each in called)


@functools.lru_cache(1024)
def _edited(method: Any, edit: InlineRotations) -> Any:
    tree = tree_of(method) if _may_rotate(method, edit.owner) else None
    if tree is None or not tree.args.args or stores(tree, tree.args.args[0].arg):
        return method
    outliner = _Outliner(method, tree, edit)
    outliner.block(tree.body)
    return rebuilt(method, tree, {**outliner.helpers, "gems_is_still": _is_still}) if outliner.helpers else method


def _assigned(statement: Any) -> list[str] | None:
    """The names of `a = ...` or `a, b = ...`."""
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    targets: Any = statement.targets[0].elts if isinstance(statement.targets[0], ast.Tuple) else statement.targets
    return [each.id for each in targets] if all(isinstance(each, ast.Name) for each in targets) else None


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    """The sums and calls in it, the outermost first."""
    if isinstance(node, (ast.BinOp, ast.Call)):
        yield node
    for child in () if isinstance(node, LAZY) else ast.iter_child_nodes(node):
        yield from _expressions(child)


class _Outliner:
    def __init__(self, method: Any, tree: ast.FunctionDef, edit: InlineRotations) -> None:
        self.method, self.tree, self.edit, self.self_name = method, tree, edit, tree.args.args[0].arg
        code = method.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.helpers: dict[str, Any] = {}

    def block(self, body: list[Any]) -> None:
        for statement in list(body):
            if isinstance(statement, (ast.If, ast.For, ast.With)):
                self.block(statement.body)
                self.block(getattr(statement, "orelse", []))
            elif isinstance(statement, (ast.Assign, ast.Return)) and statement.value is not None:
                if not self.in_expressions(statement):
                    self.in_statements(body, statement)

    def in_expressions(self, statement: Any) -> bool:
        done: set[ast.AST] = set()
        for node in list(_expressions(statement.value)):
            if node not in done and (found := self.outlined([], node)):
                done.update(ast.walk(node))
                replace(statement, node, ast.copy_location(ast.IfExp(*found, copy.deepcopy(node)), node))
        return bool(done)

    def in_statements(self, body: list[Any], last: Any) -> None:
        end = body.index(last)
        for start in range(end - 1, max(end - _MOST_STATEMENTS, 0) - 1, -1):
            if _assigned(body[start]) is None:
                return
            steps = body[start:end]
            names = {name for each in steps for name in _assigned(each) or ()}.difference(_assigned(last) or ())
            is_private = not any(self.is_read_later(name, body, start, end) for name in names)
            if is_private and (found := self.outlined(steps, last.value)):
                short = copy.copy(last)
                short.value = found[1]
                body[start : end + 1] = [ast.copy_location(ast.If(found[0], [short], [*steps, last]), last)]
                return

    def is_read_later(self, name: str, body: list[Any], start: int, end: int) -> bool:
        """Whether code outside these statements may read the value that they leave in the variable."""
        if isinstance(body[end], ast.Return):
            return False
        if uses(body[end].targets[0], name) or name in self.method.__code__.co_cellvars:
            return True
        later = next((each for each in body[end + 1 :] if uses(each, name)), None)
        if later is not None:
            return name not in (_assigned(later) or ()) or bool(uses(later.value, name))
        inside = sum(len(uses(each, name)) for each in body[start : end + 1])
        return body is not self.tree.body and inside != len(uses(self.tree, name))

    def outlined(self, steps: list[Any], result: Any) -> tuple[Any, Any] | None:
        """If that is a rotation: the condition under which a call computes the same, and the call."""
        body = copy.deepcopy([*steps, ast.copy_location(ast.Return(result), result)])
        nodes = [node for each in body for node in ast.walk(each)]
        if any(isinstance(each, LAZY) for each in nodes):
            return None
        operands: dict[str, tuple[str, Any]] = {}
        methods: dict[str, Any] = {}
        bound: set[str] = set()
        for statement in body:
            if not self.collect(statement, statement.value, bound, operands, methods):
                return None
            bound.update(_assigned(statement) or ())
        products = sum(isinstance(each, ast.Mult) for each in nodes)
        is_complex = any(getattr(each, "attr", "") == "view_as_real" for each in nodes)
        if len(operands) not in (3, 4) or not (methods or is_complex or products > 1):
            return None
        order = list(operands.values())
        orders = [order] + [[order[i], *order[:i], *order[i + 1 :]] for i in (1, 2) if len(order) == 3]
        for candidate in orders:  # the rotated tensor comes first
            function = self.function([name for name, _ in candidate], body, methods)
            if isinstance(rotation_of(function), Rotation):
                return self.call(self.edit.fuse(function), [value for _, value in candidate], methods, result)
        return None

    def collect(self, root: Any, node: Any, bound: set[str], operands: Any, methods: dict[str, Any]) -> bool:
        """Notes what the expression reads, and replaces its uses of `self`. False if it cannot leave the method."""
        if isinstance(node, ast.Call) and getattr(getattr(node.func, "value", None), "id", None) == self.self_name:
            found = _selfless(self.edit.owner, getattr(node.func, "attr", ""))
            if found is None:
                return False
            methods[node.func.attr] = found[0]  # type: ignore[attr-defined]
            node.func = statement_of(f"gems_method_{node.func.attr}", node).value  # type: ignore[attr-defined]
            node.args = [statement_of("None", node).value] * found[1] + node.args
        elif self.is_attribute(node) and is_pure(node) and not any(uses(node, name) for name in bound):
            name, _ = operands.setdefault(ast.dump(node), (f"gems_operand_{len(operands)}", node))
            replace(root, node, statement_of(name, node).value)
            return True
        elif isinstance(node, ast.Name) and node.id in self.locals and node.id not in bound:
            operands.setdefault(node.id, (node.id, copy.copy(node)))
            return node.id != self.self_name
        return all(self.collect(root, each, bound, operands, methods) for each in list(ast.iter_child_nodes(node)))

    def is_attribute(self, node: Any) -> bool:
        """Whether it is `self.table` or a part of it."""
        while isinstance(node, ast.Subscript):
            node = node.value
        return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == self.self_name

    def function(self, parameters: list[str], body: list[Any], methods: dict[str, Any]) -> Any:
        tree = statement_of(f"def outlined({', '.join(parameters)}): pass", body[0])
        tree.body = body
        function = rebuilt(self.method, tree, {f"gems_method_{name}": each for name, each in methods.items()})
        function.__defaults__ = function.__kwdefaults__ = None
        return function

    def call(self, fused: Function, operands: list[Any], methods: dict[str, Any], at: Any) -> tuple[Any, Any]:
        name, conditions = f"gems_rope_{len(self.helpers)}", []
        self.helpers[name] = fused
        for method, function in methods.items():  # a program may replace it
            self.helpers[f"gems_method_{method}"] = function
            conditions.append(f"gems_is_still({self.self_name}.{method}, gems_method_{method})")
        call = statement_of(f"{name}({', '.join(f'_{i}' for i in range(len(operands)))})", at, *operands)
        return statement_of(" and ".join(conditions) or "True", at).value, call.value
