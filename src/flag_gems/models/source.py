"""A function's syntax tree, and the function that a changed tree compiles to."""

from __future__ import annotations

import ast
import copy
import dis
import inspect
import textwrap
from types import CellType, CodeType
from typing import Any

from flag_gems.models.functions import copy_of, instructions

_MEANINGFUL = {*dis.hasname, *dis.haslocal, *dis.hasconst, *dis.hasfree, *dis.hascompare}


def _compiled(tree: ast.FunctionDef, like: CodeType, free: tuple[str, ...]) -> CodeType:
    outer: Any = ast.parse(f"def outer({', '.join(free)}): pass")
    outer.body[0].body = [tree]
    code = compile(ast.fix_missing_locations(outer), like.co_filename, "exec", dont_inherit=True)
    for name in ("outer", tree.name):
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    return code


def _meaning(code: CodeType) -> list[Any]:
    """What does not depend on the file round the function."""
    found = [each for each in instructions(code) if each.opcode in _MEANINGFUL or each.opname.startswith("BINARY_")]
    return [each.argval for each in found if "<locals>" not in str(each.argval)]


def tree_of(function: Any) -> ast.FunctionDef | None:
    """None if there is no source, or it does not compile to the function's code, as after an edit of the file."""
    if hasattr(function, "gems_tree"):  # one that `rebuilt` made
        return copy.deepcopy(function.gems_tree)
    code = function.__code__
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):
        return None
    tree.decorator_list = []
    return tree if _meaning(_compiled(tree, code, code.co_freevars)) == _meaning(code) else None


def rebuilt(function: Any, tree: ast.FunctionDef, helpers: dict[str, Any]) -> Any:
    """The function with this tree, which may name the helpers. It keeps its globals, and its lines in tracebacks."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    cells.update({name: CellType(value) for name, value in helpers.items()})
    code = _compiled(tree, function.__code__, tuple(cells))
    result = copy_of(function, code, function.__globals__, tuple([cells[name] for name in code.co_freevars]))
    result.gems_tree = tree
    return result
