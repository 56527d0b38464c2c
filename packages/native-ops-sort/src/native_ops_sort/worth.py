"""The calls that we cannot take, and those that we could but would not speed up."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from native_core.kit.plan import Decline, Trivial
from native_cutedsl.sorting.plan import MAX_SORT_LENGTH
from native_ops_sort.spec import EXACT_IN_FLOAT32, NETWORK_SIZES


def unsupported(shape: Sequence[int], dim: int, queries: int = 1) -> Decline | None:
    if not -len(shape) <= dim < len(shape):
        return Decline(Trivial("the dim is out of range, or there is none"))
    if shape[dim] < 2 or prod(shape) == 0:
        return Decline(Trivial("there is nothing to order"))
    if shape[dim] > MAX_SORT_LENGTH or prod(shape) // shape[dim] * queries > MAX_SORT_LENGTH:
        return Decline("there are too many rows, or they are too long")
    return None


def no_gain_on_selection(length: int, searches: int) -> Decline | None:
    """Each rank that is sought costs a few reads of the row. aten's quantile sorts once instead,
    with our kernel, but in torch 2.11 it refuses a row of more than 2**24."""
    if NETWORK_SIZES[-1] < length <= EXACT_IN_FLOAT32 and searches > (4 if length < 1 << 16 else 8):
        return Decline("one sort is quicker than so many searches")
    return None
