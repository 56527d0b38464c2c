"""The shape of a block's tile. It decides how fast a call is, and never what its result is."""

from __future__ import annotations

from collections.abc import Sequence

from native_core.kit.axes import Axis, along
from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.integers import greatest, least
from native_core.kit.plan import contiguous_strides
from native_cutedsl.device import Device
from native_cutedsl.primitives.tiles import Tiles, bits_for
from native_ops_scan.spec import MAX_THREADS, Recipe

_NONE = Axis(1, (0, 0))

# Log2 of a tile's least extent along the scan, if rows are that long. A chain reads one total for
# each run of a tile.
_DEPTH_BITS = 8


def lay_out(shape: Sequence[int], strides: Sequence[int], dim: int) -> Tiles:
    """The tile's dims: the scan's, the outputs' innermost other axis, and the input's innermost
    other axis, or else the next one."""
    row, batch = along(dim, shape, strides, contiguous_strides(shape))
    first, *others = batch or [_NONE]
    second = 0
    for k, axis in enumerate(others):
        if 0 < axis.stride < least(row.stride, first.stride, others[second].stride):
            second = k
    return Tiles((row, first, others.pop(second) if others else _NONE), tuple(others))


def choose_run_bits(kind: str, source: str, result: str, is_long_row: bool) -> int:
    """Longer runs keep more bytes on chip. Only a sum's result does not depend on them."""
    if kind != "cumsum" or result not in FLOATS or max(ITEMSIZE[source], ITEMSIZE[result]) > 4:
        return 4
    return 5 if is_long_row or ITEMSIZE[source] == ITEMSIZE[result] == 2 else 4


def blocks_ahead(recipe: Recipe, bits: Sequence[int], device: Device) -> int:
    """The prefetch distance. It keeps memory busy while blocks compute or wait. At a much greater
    distance, L2 would drop the tile before its use."""
    return greatest(20 * 1024 * device.sms // ITEMSIZE[recipe.source] >> sum(bits), 1)


def choose_tile(recipe: Recipe, tiles: Tiles, device: Device) -> list[int]:
    """Log2 of the tile's extent in each dim."""
    whole, run = tiles.full_bits, recipe.run_bits
    _, *across = tiles.line_bits([ITEMSIZE[recipe.source], ITEMSIZE[recipe.result]])
    threads = MAX_THREADS
    while 2 * recipe.smem(threads) > device.smem and threads > 256:  # two blocks share an SM
        threads //= 2
    total = greatest(run + bits_for(128), whole[0] + sum(across))
    if total > run + bits_for(threads):  # a chain: along rows, smaller blocks wait less
        total = run + bits_for(threads) if sum(across) else 12
    total = greatest(least(total, sum(whole)), run + bits_for(32))
    return tiles.distribute(total, [_DEPTH_BITS, *across])
