"""The integer arithmetic that plans size their tiles with.

Python's `min` and `max` compare, and the gate needs a recording for each way that a comparison can
go. `math.gcd` and `math.isqrt` would need one for every size. These need one in all.
"""

import math
from collections.abc import Callable
from functools import reduce

from native_core.plan import tape
from native_core.plan.tape import Number, Traced


def _recorded(function: Callable[[int, int], int], code: int) -> Callable[[int, int], int]:
    def of_two(a: Number, b: Number) -> int:
        if type(a) is Traced or type(b) is Traced:
            result: int = tape.apply(function, code, None, a, b)
            return result
        return function(a, b)

    return of_two


_smaller, _larger = _recorded(min, tape.SMALLER), _recorded(max, tape.LARGER)
_gcd, _root = _recorded(math.gcd, tape.GCD), _recorded(lambda n, _: math.isqrt(n), tape.SQUARE_ROOT)


def least(*numbers: int) -> int:
    return reduce(_smaller, numbers)


def greatest(*numbers: int) -> int:
    return reduce(_larger, numbers)


def gcd(*numbers: int) -> int:
    return reduce(_gcd, numbers)


def isqrt(n: int) -> int:
    return _root(n, 0)


def ceil_div(a: int, b: int) -> int:
    """For a positive `b`."""
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << _larger(n - 1, 0).bit_length()


def power_below(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << _larger(n, 1).bit_length() - 1
