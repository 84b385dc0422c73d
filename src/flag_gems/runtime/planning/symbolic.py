"""Symbolic sizes: running a planner on them records a program that makes its plan for other sizes too.

A `Symbol` stands for an int or a float. Arithmetic on it adds an instruction to its `Trace`, and a comparison adds a
guard with the outcome. It is no subclass of `int`, so any other use, such as `range(n)` or `hash(n)`, has to ask for
the value. That adds a guard on the value, and the symbol is a constant from then on. So for any sizes that pass the
guards, the planner would take the same path. Only `type(n) is int` can tell the difference: use `isinstance`.

native/templates.cpp runs the programs.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

_MOST_INSTRUCTIONS = 4096
_INT64_LIMIT = 2**63
_EXACT_IN_FLOAT = 2**53
_WORD, _DOUBLE = struct.Struct("q"), struct.Struct("d")

# As in templates.cpp. From VALUE on they are guards.
Opcode = enum.IntEnum(  # type: ignore[misc]
    "Opcode",
    "CONSTANT ADD SUB MUL FLOORDIV MOD AND OR XOR LSHIFT RSHIFT GCD BIT_LENGTH TO_FLOAT FADD FSUB FMUL FDIV FLOOR "
    "VALUE EQ LT LE FEQ FLT FLE",
    start=0,
)
_NEUTRAL: dict[int, int] = {Opcode.ADD: 0, Opcode.SUB: 0, Opcode.MUL: 1, Opcode.FLOORDIV: 1}


def as_float(word: int) -> float:
    return _DOUBLE.unpack(_WORD.pack(word))[0]


def as_word(value: float) -> Any:
    """A float's bits. A register holds just those, so a symbol stays as it is."""
    return value if type(value) is Symbol else _WORD.unpack(_DOUBLE.pack(value))[0]


class TooLong(Exception):
    """The program would take about as long as planning does."""


class Trace:
    """A program over registers: first the inputs, and then one for each instruction's result."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.inputs = [Symbol(self, register, value) for register, value in enumerate(inputs)]
        self.words: list[int] = []  # of each instruction: the opcode, two operands, and a guard's outcome
        self._results: dict[tuple[int, int, int], Symbol] = {}

    def add(self, opcode: int, a: int, b: int, value: Any, outcome: int = 0) -> Symbol:
        """The instruction's result. It is added only once."""
        results, key = self._results, (opcode, a, b)
        result = results.get(key)
        if result is None:
            if len(results) == _MOST_INSTRUCTIONS:
                raise TooLong
            result = results[key] = Symbol(self, len(self.inputs) + len(results), value)
            self.words += (opcode, a, b, outcome)
        return result

    def register_of(self, operand: Any, is_float: bool) -> int:
        if type(operand) is Symbol:
            if operand.trace is self:
                if is_float and type(operand.value) is int:
                    return self.add(Opcode.TO_FLOAT, operand.register, 0, float(operand.value)).register
                return operand.register
            operand = operand.pin()
        return self.add(Opcode.CONSTANT, as_word(float(operand)) if is_float else int(operand), 0, None).register

    def close(self) -> None:
        """A symbol that outlives the planner's run, as in a cache, is a constant."""
        for symbol in (*self.inputs, *self._results.values()):
            symbol.trace = None


def _binary(function: Callable[[Any, Any], Any], on_ints: int | None, on_floats: int | None = None) -> tuple[Any, Any]:
    """A method and its reflection. Where there is no instruction, both operands become constants."""
    is_guard = on_ints is not None and on_ints > Opcode.VALUE

    def apply(a: Any, b: Any) -> Any:
        x, trace = (a.value, a.trace) if type(a) is Symbol else (a, None)
        y, trace = (b.value, trace or b.trace) if type(b) is Symbol else (b, trace)
        if not (isinstance(x, (int, float)) and isinstance(y, (int, float))):
            return NotImplemented
        if trace is None:
            return function(x, y)
        is_float = on_ints is None or isinstance(x, float) or isinstance(y, float)
        opcode, limit = (on_floats, _EXACT_IN_FLOAT) if is_float else (on_ints, _INT64_LIMIT)
        try:
            value = function(x, y)
        except (ArithmeticError, ValueError):  # the planner may catch it
            opcode = value = None
        if opcode is None or any(isinstance(each, int) and abs(each) >= limit for each in (x, y, value)):
            return function(constant_of(a), constant_of(b))
        if not is_float and opcode in _NEUTRAL:
            if type(b) is int and b == _NEUTRAL[opcode]:
                return a
            if type(a) is int and a == _NEUTRAL[opcode] and opcode in (Opcode.ADD, Opcode.MUL):
                return b
        left, right = trace.register_of(a, is_float), trace.register_of(b, is_float)
        result = trace.add(opcode, left, right, value, value if is_guard else 0)
        return value if is_guard else result

    return apply, lambda b, a: apply(a, b)


def constant_of(value: Any) -> Any:
    return value.pin() if type(value) is Symbol else value


_gcd = _binary(math.gcd, Opcode.GCD)[0]


def gcd(*integers: int) -> int:
    """`math.gcd`, which would make constants of symbols."""
    return functools.reduce(_gcd, integers, 0) if Symbol in map(type, integers) else math.gcd(*integers)


class Symbol:
    __slots__ = ("trace", "register", "value")

    def __init__(self, trace: Trace, register: int, value: Any) -> None:
        self.trace: Trace | None = trace  # None once it is a constant
        self.register = register
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """For `isinstance`."""
        return type(self.value)

    @property
    def word(self) -> int:
        return as_word(self.value) if type(self.value) is float else self.value

    def pin(self) -> Any:
        """The value, which the program then holds for alone."""
        if self.trace:
            self.trace.add(Opcode.VALUE, self.register, 0, None, self.word)
            self.trace = None
        return self.value

    __add__, __radd__ = _binary(operator.add, Opcode.ADD, Opcode.FADD)
    __sub__, __rsub__ = _binary(operator.sub, Opcode.SUB, Opcode.FSUB)
    __mul__, __rmul__ = _binary(operator.mul, Opcode.MUL, Opcode.FMUL)
    __truediv__, __rtruediv__ = _binary(operator.truediv, None, Opcode.FDIV)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, Opcode.FLOORDIV)
    __mod__, __rmod__ = _binary(operator.mod, Opcode.MOD)
    __and__, __rand__ = _binary(operator.and_, Opcode.AND)
    __or__, __ror__ = _binary(operator.or_, Opcode.OR)
    __xor__, __rxor__ = _binary(operator.xor, Opcode.XOR)
    __lshift__, __rlshift__ = _binary(operator.lshift, Opcode.LSHIFT)
    __rshift__, __rrshift__ = _binary(operator.rshift, Opcode.RSHIFT)
    __pow__, __rpow__ = _binary(operator.pow, None)
    __lt__, __gt__ = _binary(operator.lt, Opcode.LT, Opcode.FLT)
    __le__, __ge__ = _binary(operator.le, Opcode.LE, Opcode.FLE)
    __eq__ = _binary(operator.eq, Opcode.EQ, Opcode.FEQ)[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self + 0

    def __bool__(self) -> bool:
        return self != 0

    def bit_length(self) -> Any:
        length = self.value.bit_length()
        return self.trace.add(Opcode.BIT_LENGTH, self.register, 0, length) if self.trace else length

    def __floor__(self) -> Any:
        if type(self.value) is int:
            return self
        if self.trace and abs(self.value) < _EXACT_IN_FLOAT:
            return self.trace.add(Opcode.FLOOR, self.register, 0, math.floor(self.value))
        return math.floor(self.pin())

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __int__(self) -> int:
        return constant_of(math.ceil(self) if type(self.value) is float and self < 0 else math.floor(self))

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.pin(), digits)

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin())

    def __format__(self, specification: str) -> str:
        return format(self.pin(), specification)
