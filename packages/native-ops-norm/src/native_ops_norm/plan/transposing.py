"""The launch of the `transposing` kernel."""

from __future__ import annotations

from math import prod

from native_core.kit.axes import is_run
from native_core.kit.integers import greatest, least, power_below
from native_core.kit.plan import ALIGNMENT, Launch, View
from native_core.kit.steps import Steps
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level, table
from native_ops_norm.spec import (
    MAX_LENGTH,
    TRANSPOSING_THREADS,
    Recipe,
    TransposingGrid,
    TransposingSpec,
)
from native_ops_norm.tiling import WARP

_TILE_BYTES = 40 * 1024  # so that five blocks share an H100's SM


def suits_transposing(x: View, dim: int) -> bool:
    """Whether `dim` is innermost in memory, and a warp can write a line of each plane. The first
    dim is the batch, which has no part in this."""
    shape, strides = ([*numbers[:dim], *numbers[dim + 1 :], numbers[dim]] for numbers in x[:2])
    plane, pitch = prod(x.shape[dim + 1 :]), _pitch(x, dim)
    if dim == 0 or not WARP <= plane <= MAX_LENGTH // 4 or WARP * pitch > _TILE_BYTES:
        return False
    return is_run(shape, strides) and (pitch == shape[-1] * x.itemsize or x.align == ALIGNMENT)


def add_transposing(steps: Steps, recipe: Recipe, x: View, dim: int) -> None:
    """Add the launch, and the op's output."""
    length, pitch = x.shape[dim], _pitch(x, dim)
    lanes = least(power_below(_TILE_BYTES // pitch), TRANSPOSING_THREADS)
    grid = TransposingGrid(x.numel // length, length, pitch, lanes.bit_length() - 1)
    vectors = greatest(length * x.itemsize // VECTOR_BYTES, 1)
    sizes = table(grid, Level.of(prod(x.shape[dim + 1 :])), Level.of(vectors))
    result = steps.output(x.shape, recipe.result, align=4)
    steps.launches.append(Launch(TransposingSpec(recipe), [x, result, sizes]))
    steps.names.append("transposing")


def _pitch(x: View, dim: int) -> int:
    """An even number of vectors would start many pixels on the same bank, and gets one more."""
    nbytes = x.shape[dim] * x.itemsize
    return nbytes + VECTOR_BYTES * (nbytes % (2 * VECTOR_BYTES) == 0)
