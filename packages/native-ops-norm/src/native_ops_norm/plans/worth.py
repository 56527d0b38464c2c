"""The calls that we cannot take, and those that we could but would not speed up.

NATIVE_OPS_FORCE=1 takes the latter anyway. A small call is taken like a large one, or a row would
get aten's bits in one batch and ours in another.
"""

from __future__ import annotations

from native_core.kit.plan import Decline, Trivial
from native_ops_norm.geometry import MOST
from native_ops_norm.spec import Recipe

_AT_THE_FLOOR = Decline("aten is at the memory floor on such rows")


def out_of_range(rows: int, length: int) -> Decline | None:
    if rows == 0 or length < 2:
        return Decline(Trivial("there is nothing to normalise"))
    if rows > MOST or length > MOST:
        return Decline("there are too many rows, or they are too long")
    return None


def no_gain_on_softmax_rows(recipe: Recipe, length: int) -> Decline | None:
    if recipe.backward and recipe.kind == "softmax":  # aten first multiplies, in a pass of its own
        return None
    if length > (1024 if recipe.backward else 2048):
        return None

    # Here aten holds a row in a warp's registers. It falls behind on narrow types, and on rows that
    # leave most of a warp idle.
    if recipe.source == "float32":
        return _AT_THE_FLOOR if recipe.backward or length > 48 else None
    if (recipe.backward and length < 12) or (recipe.result == "float32" and length % 4 != 0):
        return _AT_THE_FLOOR
    return None


def no_gain_on_parameters(rows: int, length: int) -> Decline | None:
    """Of a layer or RMS norm's gradients for the weight and the bias alone. They add up the batch,
    so they may depend on it. For few rows, aten needs one launch where we need two."""
    return Decline("too small to gain") if rows < 1024 or rows * length < 1 << 21 else None
