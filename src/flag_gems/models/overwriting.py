"""Finds a `forward` that overwrites a tensor after a child has read it, as in `x += self.block(x)`.

Fused norms, adapters and experts keep their input for the backward pass, where the model's own code may have kept a
cast or a part of it. Inside such a module they therefore copy it. A frozen MLP does without its epilogues there.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from flag_gems.models.functions import instructions
from flag_gems.models.patching import is_ours, original_class
from flag_gems.models.source import tree_of

COPIES = "gems_copies"  # in a patch
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)


def _may_overwrite(function: Any) -> bool:
    return any(
        each.opname.startswith(("INPLACE_", "STORE_SUBSCR", "STORE_SLICE"))
        or (each.opname == "BINARY_OP" and each.argrepr.endswith("="))
        or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval.endswith("_") and each.argval[0] != "_")
        for each in instructions(function.__code__)
    )


def _overwritten(statement: ast.AST) -> Iterator[str]:
    """The `x` of `x += y`, `x[i] = y` and `x.add_(y)`."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield getattr(node.value, "id", "")
        elif isinstance(node, ast.Attribute) and node.attr.endswith("_") and node.attr[0] != "_":
            yield getattr(node.value, "id", "")
        elif isinstance(node, ast.AugAssign):
            yield getattr(node.target, "id", "")


def _given_to_children(statement: ast.AST, local_names: tuple[str, ...]) -> Iterator[str]:
    """A child is `self.name`, an item of that, or a local variable."""
    for call in (each for each in ast.walk(statement) if isinstance(each, ast.Call)):
        callee = call.func.value if isinstance(call.func, ast.Subscript) else call.func
        is_attribute = isinstance(callee, ast.Attribute) and getattr(callee.value, "id", None) in local_names[:1]
        if is_attribute or getattr(callee, "id", None) in local_names:
            arguments = [*call.args, *[each.value for each in call.keywords if each.arg]]
            yield from (each.id for each in arguments[:1] if isinstance(each, ast.Name))


@functools.lru_cache(1024)
def overwrites_inputs(forward: Any) -> bool:
    """Goes through the statements in the order of the source, and follows the names of each tensor."""
    function = inspect.unwrap(forward)
    if not (isinstance(function, FunctionType) and _may_overwrite(function)):
        return False
    tree, code = tree_of(function), function.__code__
    if tree is None:
        return True
    readers: dict[str, list[ast.AST]] = {}  # names for one tensor share a list
    for statement in sorted((each for each in ast.walk(tree) if isinstance(each, _STATEMENTS)), key=lambda x: x.lineno):
        for name in _given_to_children(statement, code.co_varnames + code.co_cellvars):
            readers.setdefault(name, []).append(statement)
        if any(readers.get(name) for name in _overwritten(statement)):
            return True
        if isinstance(statement, ast.Assign):
            shared = readers.setdefault(statement.value.id, []) if isinstance(statement.value, ast.Name) else None
            for node in (each for target in statement.targets for each in ast.walk(target)):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    readers[node.id] = [] if shared is None else shared
    return False


def exposed_in(model: nn.Module) -> set[int]:
    """The ids of the modules whose input may be overwritten."""
    modules = [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]
    overwriting = [each for each in modules if overwrites_inputs(original_class(each).forward)]
    return {id(each) for parent in overwriting for each in parent.modules()}


def with_copies(model: nn.Module, survey: Iterator[Any], key: str) -> Iterator[Any]:
    """A kernel's survey, with `gems_copies` set in the exposed modules' patches that have `key`."""
    exposed = exposed_in(model)
    for name, module, verdict in survey:
        if id(module) in exposed and isinstance(verdict, dict) and key in verdict:
            verdict[COPIES] = True
        yield name, module, verdict


def safe_to_keep(module: nn.Module, x: Any) -> Any:
    """The module's input, or a copy of it if it may be overwritten before the backward pass."""
    return x.clone() if getattr(type(module), COPIES, False) and torch.is_grad_enabled() and is_ours(x) else x
