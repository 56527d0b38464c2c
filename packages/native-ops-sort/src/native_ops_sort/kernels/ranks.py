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
    Mode,
    Request,
)


class Job(NamedTuple):
    source: Any
    values: Any
    indices: Any
    """An address, or 0 if the op returns no indices."""
    quantiles: Any
    """The address of a tensor `q`, or 0."""
    q: Any
    request: Request


class Targets(NamedTuple):
    """The one or two ranks whose elements make a result."""

    ranks: list[Int32]
    weight: Any = None
    """The interpolation weight of the second rank's element."""
    is_valid: Any = None
    """Whether `q` is from 0 to 1. If not, the result is NaN."""


def target_ranks(job: Job, mode: Mode, n: Int32, nans: Int32, query: Int32) -> Targets:
    request = job.request
    last = select(request.nans == NANS_ARE_SKIPPED, larger(n - nans - 1, Int32(0)), n - 1)
    if mode == "element":
        targets = Targets([select(request.rank < 0, last >> 1, request.rank)])
    else:
        is_tensor = job.quantiles != 0
        q = get(load_input, job.quantiles + wide(query) * request.stride, Float32, is_tensor)
        q = select(is_tensor, q, job.q)
        is_valid = (q >= 0) & (q <= 1)
        q = select(is_valid, q, 0)
        rounded = Float64(compute("mul.rn.f32", Float32, q, Float32(last)))
        point = select(n > request.longest_in_float32, Float64(q) * Float64(last), rounded)
        targets = _around(point, mode, request.interpolation)._replace(is_valid=is_valid)
    poisoned = (request.nans == NAN_WINS) & (nans > 0)
    return targets._replace(ranks=[select(poisoned, n - nans, rank) for rank in targets.ranks])


def _around(point: Float64, mode: Mode, interpolation: Int32) -> Targets:
    down, up, nearest = (compute(f"cvt.{to}.s32.f64", Int32, point) for to in ("rmi", "rpi", "rni"))
    if mode == "between":
        weight = Float32(point - Float64(down))
        return Targets([down, up], select(interpolation == HALFWAY, 0.5, weight))
    return Targets([select(interpolation == DOWN, down, select(interpolation == UP, up, nearest))])


def write_found(
    job: Job,
    dtype: str,
    row: Row,
    query: Int32,
    targets: Targets,
    found: Sequence[tuple[Words, Int32]],
    where: Boolean,
) -> None:
    """`found` has the element and the index of each rank."""
    (element, index), position = found[0], row.target + wide(query)
    if targets.is_valid is not None:
        values = [unpack(words, dtype, 1)[0] for words, _ in found]
        value = (
            values[0]
            if targets.weight is None
            else _interpolate(values[0], values[1], targets.weight)
        )
        element = pack([select(targets.is_valid, value, math.nan)], dtype)
    store_global(job.values + position * ITEMSIZE[dtype], element, where, ITEMSIZE[dtype])
    store_global(job.indices + position * 8, [index, 0], where & (job.indices != Int64(0)))


def _interpolate(below: Float32, above: Float32, weight: Float32) -> Float32:
    """Interpolate from the nearer end, as `lerp` does."""
    gap = above - below
    from_below = cute.math.fma(weight, gap, below)
    from_above = cute.math.fma(-gap, 1 - weight, above)
    return select(weight < 0.5, from_below, from_above)
