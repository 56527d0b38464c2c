"""Which ranks a call wants of a row, and writing its result from the elements found there.

A quantile's rank is rounded and interpolated in the very steps that aten takes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Float64, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.elements import get, pack, unpack
from native_cutedsl.primitives.memory import Words, load_input, store_global, wide
from native_cutedsl.ptx import compute, larger, select
from native_cutedsl.sorting.teams import Row
from native_ops_sort.spec import (
    DOWN,
    HALFWAY,
    NAN_WINS,
    NANS_ARE_SKIPPED,
    UP,
    Goal,
    Wanted,
)


class Call(NamedTuple):
    source: Any
    values: Any
    indices: Any
    """0 if there are none."""
    quantiles: Any
    """The address of a tensor `q`, or 0."""
    q: Any
    wanted: Wanted


class Aim(NamedTuple):
    ranks: list[Int32]
    weight: Any = None
    """Of the second rank's element."""
    is_valid: Any = None
    """Whether `q` is from 0 to 1. If not, the result is NaN."""


def aim_at(call: Call, goal: Goal, n: Int32, nans: Int32, query: Int32) -> Aim:
    wanted = call.wanted
    last = select(wanted.nans == NANS_ARE_SKIPPED, larger(n - nans - 1, Int32(0)), n - 1)
    if goal == "element":
        aim = Aim([select(wanted.rank < 0, last >> 1, wanted.rank)])
    else:
        is_tensor = call.quantiles != 0
        q = get(load_input, call.quantiles + wide(query) * wanted.first, Float32, is_tensor)
        q = select(is_tensor, q, call.q)
        is_valid = (q >= 0) & (q <= 1)
        q = select(is_valid, q, 0)
        rounded = Float64(compute("mul.rn.f32", Float32, q, Float32(last)))
        position = select(n > wanted.longest_in_float32, Float64(q) * Float64(last), rounded)
        aim = _around(position, goal, wanted.interpolation)._replace(is_valid=is_valid)
    poisoned = (wanted.nans == NAN_WINS) & (nans > 0)
    return aim._replace(ranks=[select(poisoned, n - nans, rank) for rank in aim.ranks])


def _around(position: Float64, goal: Goal, interpolation: Int32) -> Aim:
    down, up, nearest = (
        compute(f"cvt.{to}.s32.f64", Int32, position) for to in ("rmi", "rpi", "rni")
    )
    if goal == "between":
        weight = Float32(position - Float64(down))
        return Aim([down, up], select(interpolation == HALFWAY, 0.5, weight))
    return Aim([select(interpolation == DOWN, down, select(interpolation == UP, up, nearest))])


def write_found(
    call: Call,
    dtype: str,
    row: Row,
    query: Int32,
    aim: Aim,
    found: Sequence[tuple[Words, Int32]],
    where: Boolean,
) -> None:
    """`found` has the element and the index of each rank."""
    (element, index), place = found[0], row.target + wide(query)
    if aim.is_valid is not None:
        values = [unpack(words, dtype, 1)[0] for words, _ in found]
        value = values[0] if aim.weight is None else _interpolate(values[0], values[1], aim.weight)
        element = pack([select(aim.is_valid, value, math.nan)], dtype)
    store_global(call.values + place * ITEMSIZE[dtype], element, where, ITEMSIZE[dtype])
    store_global(call.indices + place * 8, [index, 0], where & (call.indices != Int64(0)))


def _interpolate(below: Float32, above: Float32, weight: Float32) -> Float32:
    """From the nearer end, as `lerp` does."""
    gap = above - below
    from_below, from_above = (
        cute.math.fma(weight, gap, below),
        cute.math.fma(-gap, 1 - weight, above),
    )
    return select(weight < 0.5, from_below, from_above)
