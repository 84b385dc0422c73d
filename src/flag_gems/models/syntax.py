"""Questions about a syntax tree, and changes to one."""

from __future__ import annotations

import ast
from typing import Any

INERT = (ast.Name, ast.Constant, ast.Attribute, ast.expr_context)
_PURE = (*INERT, ast.Subscript, ast.Slice, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
LAZY = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp, ast.NamedExpr)


def is_pure(node: Any) -> bool:
    """Arithmetic and indexing, which may be computed a step earlier."""
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", "") == "unsqueeze" and all(map(is_pure, [node.func, *node.args]))
    return isinstance(node, _PURE) and all(map(is_pure, ast.iter_child_nodes(node)))


def uses(node: ast.AST, name: str) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name]


def stores(node: ast.AST, name: str) -> bool:
    return any(not isinstance(each.ctx, ast.Load) for each in uses(node, name))


def replace(root: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for parent in ast.walk(root):
        for field, value in ast.iter_fields(parent):
            if value is old:
                setattr(parent, field, new)
            elif isinstance(value, list) and any(each is old for each in value):
                setattr(parent, field, [new if each is old else each for each in value])


def statement_of(text: str, at: ast.AST, *parts: ast.AST) -> Any:
    """The statement, with the parts in place of `_0`, `_1` and so on."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    for placeholder, part in [(uses(statement, f"_{i}")[0], part) for i, part in enumerate(parts)]:
        replace(statement, placeholder, part)
    return statement
