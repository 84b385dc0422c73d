"""Sizes that a trace must not depend on, such as the number of tokens."""

from __future__ import annotations

import operator
from collections.abc import Callable
from operator import index
from typing import Any, NoReturn


class Unrecognised(BaseException):
    """Its message is the reason in the report. It is no `Exception`, so that the traced code does not catch it."""


def _refuse(*args: Any) -> NoReturn:
    raise Unrecognised("what it computes depends on the size of its input")


def _arithmetic(function: Callable[[int, int], int], reflected: bool = False) -> Any:
    def method(self: int, other: Any) -> Any:
        if not isinstance(other, int):
            return _refuse() if isinstance(other, float) else NotImplemented
        operands = index(self), index(other)
        return FreeSize(function(*operands[:: -1 if reflected else 1]))

    return method


class FreeSize(int):
    """It may size a view, or be asserted equal to itself. Any other test of it ends the trace."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FreeSize) and index(self) == index(other) or _refuse()

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __mod__ = __rmod__ = __float__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __and__ = __rand__ = __rshift__ = __int__ = _refuse
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)


FREE_SIZES = (3, 5, 7)  # no model has rows of these lengths


def leading_sizes(count: int) -> tuple[int, ...]:
    """Distinct sizes for the dims before the last one of an example."""
    if not 0 < count < 5:
        raise Unrecognised("its input must have two to five dims")
    return [(7,), (3, 5), (3, 5, 2), (3, 5, 2, 4)][count - 1]


def marked(shape: tuple[int, ...]) -> list[int]:
    """Only the length of a row is the same in a trace as in the real call."""
    return [size if i == len(shape) - 1 and size not in FREE_SIZES else FreeSize(size) for i, size in enumerate(shape)]
