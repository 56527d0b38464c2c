"""Numbers that record what is done to them, so that the gate can do the same to other sizes.

A plan runs once on `Traced` numbers. Each piece of arithmetic becomes a step that fills a register.
Each comparison becomes a *guard*: a step whose outcome is noted. Whatever sizes give the same
outcomes take the same path through the plan, so the steps compute their answer too.

Anything else that reads a number, such as `int`, a hash or an index, *pins* it: the guard is its
value. That is always right, but a plan that pins a size is recorded again for every size.
"""

from __future__ import annotations

import copy
import math
import operator
import struct
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

Number = Any
"""An int, a float, or a `Traced` one."""

# `tape.h` has the same list. From LESS on, the steps are guards.
(
    ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, SHIFT_LEFT, SHIFT_RIGHT, AND, OR, XOR,
    SMALLER, LARGER, GCD, SQUARE_ROOT, BIT_LENGTH,
    TO_REAL, REAL_ADD, REAL_SUBTRACT, REAL_MULTIPLY, REAL_DIVIDE,
    LESS, EQUAL, REAL_LESS, REAL_AT_MOST, REAL_EQUAL, PIN,
) = range(26)  # fmt: skip
#: Added to a step's code when that operand is a value, and not a register.
FIRST_IS_VALUE, SECOND_IS_VALUE = 32, 64

_LEAST, _MOST = -(2**63), 2**63 - 1
_EXACT = 2**53  # a float holds every integer up to here


def bits(real: float) -> int:
    word: int = struct.unpack("q", struct.pack("d", real))[0]
    return word


class Tape:
    """The first registers are the inputs, and each step fills the next."""

    def __init__(self) -> None:
        self.inputs: list[int] = []
        #: Four words each: the code, two operands, and a guard's outcome.
        self.steps: list[int] = []
        self._registers: dict[tuple[int, int, int], int] = {}

    def input(self, value: float) -> Traced:
        """All inputs come before the first step."""
        self.inputs.append(bits(value) if isinstance(value, float) else value)
        return Traced(self, len(self.inputs) - 1, value)

    def step(self, code: int, a: Number, b: Number, value: Any) -> Traced:
        """Note that `code` gives `value`. The operands are this tape's numbers, or words."""
        if type(a) is Traced:
            a = a.register
        else:
            code += FIRST_IS_VALUE
        if type(b) is Traced:
            b = b.register
        else:
            code += SECOND_IS_VALUE
        fresh = len(self.inputs) + len(self._registers)
        register = self._registers.setdefault((code, a, b), fresh)
        if register == fresh:
            self.steps += (code, a, b, value if code & 31 >= LESS else 0)
        return Traced(self, register, value)


def plain(number: Number) -> Any:
    """The value in this call, with no guard. Only what executes a plan may ask."""
    return number.value if type(number) is Traced else number


def pin(number: Number) -> Any:
    """The value, with a guard that it stays the same."""
    if type(number) is not Traced:
        return number
    value = number.value
    number.tape.step(PIN, number, 0, bits(value) if type(value) is float else value)
    return value


def pin_all(value: Any) -> Any:
    """As `pin`, for every number in a nest of tuples and dataclasses."""
    if isinstance(value, tuple):
        items = map(pin_all, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, pin_all(getattr(value, field.name)))
    return pin(value)


def apply(
    function: Callable[[Any, Any], Any], code: int | None, real_code: int | None, a: Any, b: Any
) -> Any:
    """`function(a, b)`, where one is traced. What the gate could not repeat exactly is pinned."""
    tape, x, y = None, a, b
    if type(a) is Traced:
        tape, x = a.tape, a.value
    if type(b) is Traced:
        if tape and tape is not b.tape:  # a cache has kept a number of another call
            return function(pin(a), pin(b))
        tape, y = b.tape, b.value
    assert tape
    if code is not None and isinstance(x, int) and isinstance(y, int):
        value = function(x, y)
        if _LEAST <= value <= _MOST and _LEAST <= x <= _MOST and _LEAST <= y <= _MOST:
            result = tape.step(code, a, b, value)
            return value if code >= LESS else result
        if code >= LESS:  # with a constant that no register can reach
            return value
    elif not (isinstance(x, int | float) and isinstance(y, int | float)):
        return NotImplemented
    elif real_code is not None and _is_exact(x) and _is_exact(y):
        value = function(x, y)
        result = tape.step(real_code, _real(a), _real(b), value)
        return value if real_code >= LESS else result
    return function(pin(a), pin(b))


def _is_exact(value: float) -> bool:
    return isinstance(value, float) or -_EXACT <= value <= _EXACT


def _real(number: Number) -> Number:
    if type(number) is not Traced:
        return bits(number)
    if type(number.value) is float:
        return number
    return number.tape.step(TO_REAL, number, 0, float(number.value))


def _both_ways(
    function: Callable[[Any, Any], Any], code: int | None, real_code: int | None = None
) -> tuple[Any, Any]:
    def forward(a: Traced, b: Any) -> Any:
        return apply(function, code, real_code, a, b)

    def reflected(b: Traced, a: Any) -> Any:
        return apply(function, code, real_code, a, b)

    return forward, reflected


def _pinning(function: Any) -> Any:
    return lambda number, *arguments: function(pin(number), *arguments)


class Traced:
    """An int or a float on a tape. It is no subclass of either, which C code would read unseen."""

    __slots__ = "register", "tape", "value"

    def __init__(self, tape: Tape, register: int, value: Any) -> None:
        self.tape, self.register, self.value = tape, register, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does when the plan runs on plain numbers."""
        return type(self.value)

    __add__, __radd__ = _both_ways(operator.add, ADD, REAL_ADD)
    __sub__, __rsub__ = _both_ways(operator.sub, SUBTRACT, REAL_SUBTRACT)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, None, REAL_DIVIDE)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, DIVIDE)
    __mod__, __rmod__ = _both_ways(operator.mod, REMAINDER)
    __lshift__, __rlshift__ = _both_ways(operator.lshift, SHIFT_LEFT)
    __rshift__, __rrshift__ = _both_ways(operator.rshift, SHIFT_RIGHT)
    __and__, __rand__ = _both_ways(operator.and_, AND)
    __or__, __ror__ = _both_ways(operator.or_, OR)
    __xor__, __rxor__ = _both_ways(operator.xor, XOR)
    __pow__, __rpow__ = _both_ways(operator.pow, None)
    __lt__, __gt__ = _both_ways(operator.lt, LESS, REAL_LESS)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other == 1:  # every product of sizes starts so
            return self
        return apply(operator.mul, MULTIPLY, REAL_MULTIPLY, self, other)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> Any:
        return apply(operator.eq, EQUAL, REAL_EQUAL, self, other)

    def __le__(self, other: Any) -> Any:
        return _at_most(self, other)

    def __ge__(self, other: Any) -> Any:
        return _at_most(other, self)

    def __bool__(self) -> bool:
        return not self == 0

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return self ^ -1

    def __abs__(self) -> Any:
        return self if self > 0 else 0 - self

    def bit_length(self) -> Any:
        return apply(lambda a, _: a.bit_length(), BIT_LENGTH, None, self, 0)

    def bit_count(self) -> Any:
        return pin(self).bit_count()

    __index__, __int__, __float__ = map(_pinning, (operator.index, int, float))
    __floor__, __ceil__, __trunc__ = map(_pinning, (math.floor, math.ceil, math.trunc))
    __round__, __hash__, __repr__, __format__ = map(_pinning, (round, hash, repr, format))


def _at_most(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return not b < a
    return apply(operator.le, None, REAL_AT_MOST, a, b)
