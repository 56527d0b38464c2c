"""Arithmetic that keeps a plan valid for other sizes."""

from native_core.plan.integers import (
    ceil_div,
    gcd,
    greatest,
    isqrt,
    least,
    power_above,
    power_below,
    round_up,
)

__all__ = [
    "ceil_div",
    "gcd",
    "greatest",
    "isqrt",
    "least",
    "power_above",
    "power_below",
    "round_up",
]
