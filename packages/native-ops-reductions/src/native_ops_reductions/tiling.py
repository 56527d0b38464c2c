"""Which kernel walks a layout, and how its work is dealt to threads and blocks."""

from __future__ import annotations

import math
from typing import NamedTuple

from native_cutedsl.device import Device
from native_ops_reductions.layout import Axis, Layout
from native_ops_reductions.spec import (
    COLUMN_THREADS,
    MAX_ROW_THREADS,
    MERGE_THREADS,
    Family,
    Finish,
)

WARP = 32

# With 64 bytes in flight each, this many threads an SM saturate memory, and every kernel fits them.
_THREADS_PER_SM = 1024
_STAGE_BYTES = 16 * 1024
_LONGEST_STAGED_BYTES = _STAGE_BYTES // WARP
_CLUSTER_BLOCKS = 8


class Tiling(NamedTuple):
    family: Family
    vector: int
    unroll: int
    threads: int
    lanes: int
    """Threads of a block that share an output."""
    block_outputs: int
    splits: int = 1
    finish: Finish = "block"
    merge_lanes: int = 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _power_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def choose_tiling(layout: Layout, itemsize: int, misalignment: int, device: Device) -> Tiling:
    """`misalignment` is the input's address modulo 16."""
    if layout.count * layout.outputs == 0:
        return Tiling("rows", 1, _unroll(1, itemsize), 128, 1, 128)
    across, along = layout.kept[0], layout.reduced[0]
    if 0 < across.stride < (along.stride or math.inf):
        vector = _vector(across, layout.kept[1:] + layout.reduced, itemsize, misalignment)
        return _columns(layout, min(vector, 8), itemsize, device)

    vector = _vector(along, layout.reduced[1:] + layout.kept, itemsize, misalignment)
    if len(layout.reduced) > 1:
        return _rows(layout, vector, itemsize, device)
    if along.stride != 1:
        return _rows(layout, 1, itemsize, device)

    row_bytes = along.size * itemsize
    in_order = len(layout.kept) == 1
    if in_order and vector * itemsize == 16 and row_bytes <= 16 * 16:
        return _short(layout, vector)
    if vector * itemsize < 16 and row_bytes <= _LONGEST_STAGED_BYTES:
        if in_order and across.stride == along.size:
            return _staged(layout, itemsize, device)
        if row_bytes < 128:
            return _rows(layout, 1, itemsize, device)
    return _rows(layout, 16 // itemsize, itemsize, device)


def _vector(inner: Axis, others: tuple[Axis, ...], itemsize: int, misalignment: int) -> int:
    """The most elements of `inner` that one aligned load can take everywhere."""
    if inner.stride != 1:
        return 1
    strides = (axis.stride for axis in others)
    return math.gcd(16 // itemsize, misalignment // itemsize, inner.size, *strides)


def _unroll(vector: int, itemsize: int) -> int:
    return 4 if vector * itemsize == 16 else 8


def _short(layout: Layout, vector: int) -> Tiling:
    threads, unroll, lanes = 128, 4, _power_above(layout.count // vector)
    return Tiling("short", vector, unroll, threads, lanes, threads // lanes * unroll)


def _staged(layout: Layout, itemsize: int, device: Device) -> Tiling:
    fitting = _STAGE_BYTES // (layout.count * itemsize)
    threads = min(_power_below(fitting), 256)
    rounds = min(fitting // threads, layout.outputs // (threads * 16 * device.sms))
    return Tiling("staged", 1, 8, threads, 1, threads * max(rounds, 1))


def _rows(layout: Layout, vector: int, itemsize: int, device: Device) -> Tiling:
    unroll, rows = _unroll(vector, itemsize), layout.outputs
    steps = ceil_div(layout.count // vector, unroll)  # if one thread did the whole row
    full = device.sms * _THREADS_PER_SM

    lanes = (
        min(_power_above(steps), WARP) if steps <= 4 * WARP else min(_power_below(steps // 2), 256)
    )
    lanes = max(lanes, min(_power_below(full // rows), _power_above(steps), MAX_ROW_THREADS))
    splits = min(full // (rows * 512), ceil_div(steps, 512))
    if splits <= 1:
        threads = lanes if lanes > WARP else 128
        return Tiling("rows", vector, unroll, threads, lanes, threads // lanes)
    if device.capability >= 90 and (
        splits <= _CLUSTER_BLOCKS or steps <= 4 * 1024 * _CLUSTER_BLOCKS
    ):
        lanes = 512 if splits <= _CLUSTER_BLOCKS else 1024
        return Tiling(
            "rows", vector, unroll, lanes, lanes, 1, min(splits, _CLUSTER_BLOCKS), "cluster"
        )
    return _merged(Tiling("rows", vector, unroll, 512, 512, 1), splits, rows)


def _columns(layout: Layout, vector: int, itemsize: int, device: Device) -> Tiling:
    unroll, columns = _unroll(vector, itemsize), layout.outputs // vector
    steps = ceil_div(layout.count, unroll)
    full = device.sms * _THREADS_PER_SM

    narrowest = min(_power_above(columns), WARP)
    wanted = _power_below(min(4 * full // columns, steps // 4))
    lanes = min(max(wanted, COLUMN_THREADS // _power_above(columns)), COLUMN_THREADS // narrowest)
    width = COLUMN_THREADS // lanes
    tiling = Tiling("columns", vector, unroll, COLUMN_THREADS, lanes, width * vector)
    splits = min(full // (ceil_div(columns, width) * COLUMN_THREADS), steps // (4 * lanes))
    return _merged(tiling, splits, layout.outputs) if splits > 1 else tiling


def _merged(tiling: Tiling, splits: int, outputs: int) -> Tiling:
    lanes = max(_power_above(ceil_div(splits, 8)), MERGE_THREADS // _power_above(outputs))
    lanes = min(lanes, _power_above(splits), MERGE_THREADS)
    return tiling._replace(splits=splits, finish="merge", merge_lanes=lanes)
