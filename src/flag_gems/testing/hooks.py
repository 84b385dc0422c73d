"""What the modules in `cases` tell the conformance suite about an op."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from flag_gems.harness.calls import AtenCall
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.dispatch.reference import REFERENCES as DECLARED_REFERENCES

F = TypeVar("F", bound=Callable[..., Any])
Cases = Iterable[AtenCall | Callable[[], Any]]

CASES: dict[str, list[Callable[[Tensors], Cases]]] = {}  # by op name
REFERENCES: ChainMap[str, Callable[..., Any]] = ChainMap({}, DECLARED_REFERENCES)  # by key, as are the next two
COMPARISONS: dict[str, Callable[..., None]] = {}
NONDETERMINISTIC: set[str] = set()  # keys whose bits may differ from run to run on a GPU, as stock's do
NOT_SCATTERED: set[str] = set()  # keys whose stock kernel crashes on inputs with gaps in their last dim
QUICK_SAMPLES: dict[str, int] = {}  # by op name: how many of each OpInfo's samples a quick run takes, if not 6
EXPECTED_DECLINES: dict[str, set[str]] = {}  # by op name: reasons that its declaration documents under `declines`


def cases(*names: str) -> Callable[[F], F]:
    """Our own cases for the ops `names`, run once for each of their dtypes.

    The function takes a `Tensors` and yields `call(...)`s, or functions of no arguments whose calls are collected.
    Invalid calls are welcome: we must then raise as stock does.
    """

    def register(fn: F) -> F:
        for name in names:
            CASES.setdefault(name, []).append(fn)
        return fn

    return register


def reference(*keys: str) -> Callable[[F], F]:
    """The op in plain PyTorch, taking the schema's arguments by position.

    It computes the float64 reference instead of stock, and stands in for stock on a device that has no kernel.
    """

    def register(fn: F) -> F:
        REFERENCES.update(dict.fromkeys(keys, fn))
        return fn

    return register


def comparison(*keys: str) -> Callable[[F], F]:
    """Replaces the check of values where several answers are right: `fn(call, ours, stock, exact)` asserts.

    The last three are lists of tensors: the results, and then the written arguments that are not among them.
    """

    def register(fn: F) -> F:
        COMPARISONS.update(dict.fromkeys(keys, fn))
        return fn

    return register
