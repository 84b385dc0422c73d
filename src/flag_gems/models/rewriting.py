"""Joins neighbouring calls of children in a `forward`, and leaves the rest of its code as it is.

    h = a + b; ... self.norm(h)            ->  add_and_norm(self.norm, a, b)
    r = x; h = self.norm(x)                ->  norm_and_keep(self.norm, x)
    h = self.mlp(x); h = r + h             ->  mlp_and_add(self.mlp, x, r)
    self.norm(x) * scale + shift           ->  modulate(self.norm, x, scale, shift)
    self.q(x) ... self.k(x) ... self.v(x)  ->  project(x, self.q, self.k, self.v)

Each helper checks its operands at every call, and otherwise computes the expression that it stands for.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from flag_gems.models.functions import Function
from flag_gems.models.source import rebuilt, tree_of
from flag_gems.models.syntax import INERT, LAZY, is_pure, replace, statement_of, stores, uses

_TESTS = (*INERT, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.cmpop, ast.boolop, ast.unaryop)
_HELPERS = ("add_and_norm", "modulate", "project", "mlp_and_add", "norm_and_keep")


@dataclass(frozen=True)
class Fusions:
    """An edit of a `forward`, for a module with children of these names."""

    norms: tuple[str, ...]
    linears: tuple[str, ...]
    add_and_norm: Function
    modulate: Function
    project: Function
    mlps: tuple[str, ...] = ()
    mlp_and_add: Function | None = None
    norm_and_keep: Function | None = None

    def __call__(self, forward: Any) -> Any:
        return _fused(forward, self)

    def change(self, forward: Any) -> bool:
        return self(inner := inspect.unwrap(forward)) is not inner


@functools.lru_cache(1024)
def _fused(forward: Any, fusions: Fusions) -> Any:
    tree = tree_of(forward)
    if tree is None or not tree.args.args or stores(tree, tree.args.args[0].arg):
        return forward
    rewriter = _Rewriter(tree.args.args[0].arg, fusions)
    tree.body = rewriter.block(tree.body)
    helpers = {f"gems_{name}": getattr(fusions, name) for name in _HELPERS}
    return rebuilt(forward, tree, helpers) if any(uses(tree, name) for name in helpers) else forward


def _consists_of(node: ast.AST, kinds: tuple[type, ...]) -> bool:
    return all(isinstance(each, kinds) for each in ast.walk(node))


def _target(statement: Any) -> str | None:
    """The name that a statement `name = value` assigns to."""
    is_simple = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return statement.targets[0].id if is_simple and isinstance(statement.targets[0], ast.Name) else None


def _is_binary(node: Any, operator: type) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operator)


def _certain(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression that are computed exactly once, in the order in which they finish."""
    for child in () if isinstance(node, LAZY) else ast.iter_child_nodes(node):
        yield from _certain(child)
    yield node


class _Rewriter:
    def __init__(self, owner: str, fusions: Fusions) -> None:
        self.owner, self.fusions, self.numbers = owner, fusions, itertools.count()

    def calls(self, node: Any, children: tuple[str, ...]) -> bool:
        """Whether it is `self.child(x)`."""
        if not (isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords):
            return False
        is_child = isinstance(node.func, ast.Attribute) and getattr(node.func.value, "id", None) == self.owner
        return is_child and node.func.attr in children and not isinstance(node.args[0], ast.Starred)  # type: ignore

    def block(self, body: list[Any]) -> list[Any]:
        i = 0
        while i < len(body):
            rest = body[i:]
            self.inline_norms(rest[0])
            fused = self.modulation(rest) or self.residual(rest) or self.projections(rest)
            body[i:] = fused or self.branch_off(rest) or self.residual_after_mlp(rest) or rest
            for field in ("body", "orelse") if isinstance(body[i], (ast.If, ast.For, ast.With)) else ():
                if getattr(body[i], field, None):
                    setattr(body[i], field, self.block(getattr(body[i], field)))
            i += 1
        return body

    def modulated(self, node: Any) -> tuple[Any, Any, Any] | None:
        """The x, scale and shift of `x * scale + shift`."""
        if not (_is_binary(node, ast.Add) and _is_binary(node.left, ast.Mult)):
            return None
        return (
            (node.left.left, node.left.right, node.right) if is_pure(node.left.right) and is_pure(node.right) else None
        )

    def inline_norms(self, statement: Any) -> None:
        """`self.norm(x) * scale + shift` and `self.norm(a + b)`."""
        is_simple = isinstance(statement, (ast.Assign, ast.Return))
        for node in list(ast.walk(statement)) if is_simple else ():
            if (parts := self.modulated(node)) and self.calls(call := parts[0], self.fusions.norms):
                new = statement_of("gems_modulate(_0, _1, _2, _3)", node, call.func, call.args[0], *parts[1:])
                replace(statement, node, new.value)
            elif self.calls(node, self.fusions.norms) and _is_binary(total := node.args[0], ast.Add):  # type: ignore
                new = statement_of("gems_add_and_norm(_0, _1, _2)[0]", node, node.func, total.left, total.right)  # type: ignore
                replace(statement, node, new.value)

    def modulation(self, rest: list[Any]) -> list[Any] | None:
        """`h = self.norm(x)`, and then `h = h * scale + shift`."""
        name = _target(rest[0])
        if not (name and len(rest) > 1 and _target(rest[1]) == name and self.calls(rest[0].value, self.fusions.norms)):
            return None
        parts, call = self.modulated(rest[1].value), rest[0].value
        if not parts or uses(rest[1].value, name) != [parts[0]]:
            return None
        return [
            statement_of(f"{name} = gems_modulate(_0, _1, _2, _3)", rest[0], call.func, call.args[0], *parts[1:]),
            *rest[2:],
        ]

    def residual(self, rest: list[Any]) -> list[Any] | None:
        """`h = a + b`, then only other names for it, and a statement that starts by calling `self.norm(h)`."""
        name = _target(rest[0])
        if not (name and _is_binary(total := rest[0].value, ast.Add) and len(rest) > 1):
            return None
        if isinstance(rest[1], ast.If):
            return self.residual_round_branch(name, rest)
        at = 1
        while at + 1 < len(rest) and _target(rest[at]) not in (None, name) and isinstance(rest[at].value, ast.Name):
            at += 1
        user = rest[at]
        if not isinstance(user, (ast.Assign, ast.Return)) or user.value is None:
            return None
        call: Any = next((each for each in _certain(user.value) if not isinstance(each, (*INERT, ast.operator))), None)
        if not self.calls(call, self.fusions.norms) or getattr(call.args[0], "id", None) != name:
            return None
        if self.modulation(copy.deepcopy(rest[at:])) or any(self.modulated(each) for each in ast.walk(user)):
            return None
        normed = f"gems_normed_{next(self.numbers)}"
        fused = statement_of(
            f"{normed}, {name} = gems_add_and_norm(_0, _1, _2)", rest[0], call.func, total.left, total.right
        )
        replace(user, call, statement_of(normed, call).value)
        return [fused, *rest[1 : at + 1], statement_of(f"del {normed}", user), *rest[at + 1 :]]

    def residual_round_branch(self, name: str, rest: list[Any]) -> list[Any] | None:
        """GPT-2 has an optional cross-attention between the sum and the norm. Both branches get the code round them."""
        total, branch = rest[0], rest[1]
        if not (is_pure(total.value) and _consists_of(branch.test, _TESTS)) or uses(branch.test, name):
            return None
        arms = [copy.deepcopy([total, *arm, *rest[2:]]) for arm in (branch.body, branch.orelse)]
        if not any(self.residual(copy.deepcopy(arm)) for arm in arms):
            return None
        return [ast.copy_location(ast.If(branch.test, *arms), branch)]

    def branch_off(self, rest: list[Any]) -> list[Any] | None:
        """`r = x`, and then `h = self.norm(x)`, where the code that follows only adds `r` to something."""
        kept, name = _target(rest[0]), len(rest) > 1 and _target(rest[1])
        if not (kept and name and kept != name and self.fusions.norm_and_keep and isinstance(rest[0].value, ast.Name)):
            return None
        call = rest[1].value
        if not self.calls(call, self.fusions.norms) or getattr(call.args[0], "id", None) != rest[0].value.id:
            return None
        sums = [each for statement in rest[2:] for each in ast.walk(statement) if _is_binary(each, ast.Add)]
        terms = {id(each) for total in sums for each in (total.left, total.right)}
        reads = [each for statement in rest[2:] for each in uses(statement, kept) if isinstance(each.ctx, ast.Load)]
        if not reads or id(reads[0]) not in terms or self.modulation(copy.deepcopy(rest[1:])):
            return None
        return [
            statement_of(f"{name}, {kept} = gems_norm_and_keep(_0, _1)", rest[1], call.func, call.args[0]),
            *rest[2:],
        ]

    def residual_after_mlp(self, rest: list[Any]) -> list[Any] | None:
        """`h = self.mlp(x)`, and then `h = r + h`, unless a norm takes that sum in."""
        name = _target(rest[0])
        if not (name and len(rest) > 1 and _target(rest[1]) == name and self.calls(rest[0].value, self.fusions.mlps)):
            return None
        call, total = rest[0].value, rest[1].value
        if not (_is_binary(total, ast.Add) and isinstance(total.left, ast.Name) and uses(total, name) == [total.right]):
            return None
        if self.residual(copy.deepcopy(rest[1:])):
            return None
        parts = call.func, call.args[0], total.left
        return [statement_of(f"{name} = gems_mlp_and_add(_0, _1, _2)", rest[0], *parts), *rest[2:]]

    def projections(self, rest: list[Any]) -> list[Any] | None:
        """Consecutive assignments that give one variable to several linear layers, and do nothing else with it."""
        name, found = None, []  # type: ignore[var-annotated]
        for at, statement in enumerate(itertools.takewhile(lambda each: isinstance(each, ast.Assign), rest)):
            calls: Any = [each for each in _certain(statement.value) if self.calls(each, self.fusions.linears)]
            name = name or next((each.args[0].id for each in calls if isinstance(each.args[0], ast.Name)), None)
            calls = [each for each in calls if name and getattr(each.args[0], "id", None) == name]
            if name is None or len(calls) != len(uses(statement, name)):
                break
            found += [(at, each) for each in calls]
        if len(found) < 2:
            return None
        results = [f"gems_projected_{next(self.numbers)}" for _ in found]
        layers = ", ".join(ast.unparse(call.func) for _, call in found)
        for (at, call), result in zip(found, results):
            replace(rest[at], call, statement_of(result, call).value)
        end, names = found[-1][0] + 1, ", ".join(results)
        fused = statement_of(f"{names} = gems_project({name}, {layers})", rest[0])
        return [fused, *rest[:end], statement_of(f"del {names}", rest[end - 1]), *rest[end:]]
