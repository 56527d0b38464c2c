"""The calls that we cannot take, and those that we could but would not speed up.

NATIVE_OPS_FORCE=1 takes the latter anyway. Taking a call costs the host what aten's does, so these
rules are about time on the GPU.
"""

from __future__ import annotations

from native_core.kit.plan import Decline, Trivial
from native_ops_norm.geometry import MOST
from native_ops_norm.spec import Recipe

# aten gives a row one block, which from this length is slow however few rows there are...
_LONG_ROW = 8192
# ...and from this many rows, however short they are.
_MANY_ROWS = 2048
# On fewer elements of any other shape, it ends in about the time that a launch takes.
_LARGE = 1 << 20

_SMALL = Decline("too small to gain, in this shape")
_AT_THE_FLOOR = Decline("aten is at the memory floor on such rows")


def out_of_range(rows: int, length: int) -> Decline | None:
    if rows == 0 or length < 2:
        return Decline(Trivial("there is nothing to normalise"))
    if rows > MOST or length > MOST:
        return Decline("there are too many rows, or they are too long")
    return None


def no_gain_on_columns(columns: int, length: int) -> Decline | None:
    return _SMALL if length < 32 and columns * length < 1 << 15 else None


def no_gain_on_softmax_rows(recipe: Recipe, rows: int, length: int) -> Decline | None:
    if recipe.backward and recipe.kind == "softmax":  # aten first multiplies, in a pass of its own
        return None
    if length > (1024 if recipe.backward else 2048):
        return _SMALL if length < _LONG_ROW and rows * length < _LARGE else None

    # Here aten holds a row in a warp's registers. It falls behind on narrow types, and on rows that
    # leave most of a warp idle.
    if recipe.source == "float32":
        if recipe.backward or length > 48:
            return _AT_THE_FLOOR
        return _SMALL if rows * length < 4 * _LARGE else None
    if (recipe.backward and length < 12) or (recipe.result == "float32" and length % 4 != 0):
        return _AT_THE_FLOOR
    return _SMALL if rows * length < 2 * _LARGE else None


def no_gain_on_norm(
    recipe: Recipe, rows: int, length: int, for_input: bool = True, for_parameters: bool = False
) -> Decline | None:
    """Of a layer or RMS norm, and in a backward op, which gradients it is asked for."""
    if not for_input:  # aten then needs no partial sums for few rows
        return _SMALL if rows < 1024 or rows * length < 2 * _LARGE else None
    if recipe.backward and recipe.source == "float32" and not for_parameters:
        if 256 <= length <= 2048:
            return _AT_THE_FLOOR
    return _SMALL if length < _LONG_ROW and rows < _MANY_ROWS and rows * length < _LARGE else None
