"""A strided tensor and a set of dims, as the fewest nested loops that walk them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from native_core.kit.axes import Axis, merged


class Layout(NamedTuple):
    """Axes come innermost first. Neither tuple is empty.

    An axis's `out_stride` is in the output if it is kept, and else in the index of an element.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]

    @property
    def outputs(self) -> int:
        return math.prod(axis.size for axis in self.kept)

    @property
    def count(self) -> int:  # type: ignore[override]
        """Elements per output."""
        return math.prod(axis.size for axis in self.reduced)


def normalise_dims(dim: int | Sequence[int] | None, rank: int) -> frozenset[int] | None:
    """Wrap negative dims, and take no dims to mean all. None if one is out of range or repeated."""
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    dims = frozenset(d % rank for d in given if -rank <= d < rank)
    return dims if len(dims) == len(given) else None


def output_shape(shape: Sequence[int], dims: frozenset[int], keepdim: bool) -> tuple[int, ...]:
    return tuple(1 if d in dims else n for d, n in enumerate(shape) if keepdim or d not in dims)


def coalesce(
    shape: Sequence[int], strides: Sequence[int], dims: frozenset[int], indexed: bool
) -> Layout:
    """Order the axes as memory does and join those that are adjacent.

    The output is row-major. If `indexed`, so is the walk over the reduced dims, so that a position
    in the walk is the index that `argmax` reports.
    """
    kept = _row_major((shape[d], strides[d]) for d in range(len(shape)) if d not in dims)
    reduced = _row_major((shape[d], strides[d]) for d in sorted(dims))
    if not indexed and len(reduced) > 1:
        reduced = _row_major((a.size, a.stride) for a in sorted(reduced, key=_distance)[::-1])
    return Layout(_joined(sorted(kept, key=_distance)), _joined(reduced))


def _distance(axis: Axis) -> float:
    return axis.stride or math.inf  # a broadcast axis reaches no new memory, so it goes outermost


def _row_major(outermost_first: Iterable[tuple[int, int]]) -> list[Axis]:
    axes, out_stride = [], 1
    for size, stride in reversed(list(outermost_first)):
        if size != 1:
            axes.append(Axis(size, (stride, out_stride)))
            out_stride *= size
    return axes


def _joined(axes: list[Axis]) -> tuple[Axis, ...]:
    return merged(axes) or (Axis(1, (0, 1)),)
