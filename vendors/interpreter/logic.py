"""`and`, `or` and `not` on blocks. The compiler takes them element by element, which Python cannot."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import triton.language as tl


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def _and(first: Any, second: Callable[[], Any]) -> Any:
    return first & second() if _is_block(first) else first and second()


def _or(first: Any, second: Callable[[], Any]) -> Any:
    return first | second() if _is_block(first) else first or second()


def _not(value: Any) -> Any:
    return ~value if _is_block(value) else not value


# Rewritten code finds these among its globals.
FUNCTIONS = {"_gems_And": _and, "_gems_Or": _or, "_gems_Not": _not}


def _call(op: ast.AST, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"_gems_{type(op).__name__}", ast.Load()), list(args), [])


class Transformer(ast.NodeTransformer):
    """Turns the operators into calls, and hands the function on to Triton's own transformer."""

    def __init__(self, then: ast.NodeTransformer) -> None:
        self._then = then

    def visit_Module(self, node: ast.Module) -> Any:
        return self._then.visit(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        result, *rest = map(self.visit, node.values)
        for each in rest:
            lazy = ast.Lambda(ast.arguments([], [], None, [], [], None, []), each)
            result = ast.copy_location(_call(node.op, result, lazy), node)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return ast.copy_location(_call(node.op, node.operand), node) if isinstance(node.op, ast.Not) else node
