"""A call's tensors as rows, and the loops that lead to them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, is_run, loops, merged
from native_core.kit.plan import View
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_ops_norm.plan.operands import are_multiples


class Layout(NamedTuple):
    sources: Sequence[Source]
    length: int
    axes: tuple[Axis, ...]
    """The loops over the rows."""
    step: int = 1
    """Elements between a row's neighbours in the last input. See `transposed`."""

    @property
    def rows(self) -> int:
        return prod(axis.size for axis in self.axes)

    def suits(self, k: int, width: int, itemsize: int) -> bool:
        """Whether input `k` can be read in vectors of `width`."""
        strides = [axis.strides[k] for axis in self.axes]
        return _suits_vectors(width, itemsize, self.sources[k].align, strides)


def _suits_vectors(width: int, itemsize: int, align: int, strides: Sequence[int]) -> bool:
    """Whether rows with these strides are aligned for `width` elements, and do not repeat.

    Vectors are copied past the L1 cache, so all SMs would queue for a repeated row's lines of L2.
    """
    return are_multiples(width, itemsize, [align], strides) and all(s != 0 for s in strides)


def lay_out(
    steps: Steps, views: Sequence[View], dim: int, levels: int, widths: Sequence[int] = (1, 1)
) -> Layout:
    """Tensors of one shape, as rows of the dims from `dim` on, under at most `levels` loops.

    Each suits vectors of its entry in `widths`.
    """
    shape = views[0].shape

    def can_walk(view: View, width: int) -> bool:
        if not is_run(shape[dim:], view.strides[dim:]):
            return False
        strides = [axis.stride for axis in loops(shape[:dim], view.strides)]
        return len(strides) <= levels and (
            width == 1 or _suits_vectors(width, view.itemsize, view.align, strides)
        )

    fits = list(map(can_walk, views, widths))
    if len(views) > 1 and all(fits):
        fits = [len(loops(shape[:dim], *(view.strides for view in views))) <= levels] * len(views)
    sources = [steps.source(view, fit) for view, fit in zip(views, fits, strict=True)]
    return Layout(sources, prod(shape[dim:]), loops(shape[:dim], *(s.strides for s in sources)))


def transposed(views: Sequence[View], dim: int, levels: int) -> Layout | None:
    """If the last tensor's rows lie side by side, as after a transpose or in an image of planes,
    and enough of them to fill a sector. Any other tensor must be contiguous."""
    *others, x = views
    row, axes = (
        loops(x.shape[dim:], x.strides[dim:]),
        loops(x.shape[:dim], *(v.strides for v in views)),
    )
    if not (len(row) == 1 and row[0].stride > 1 and 0 < len(axes) <= levels):
        return None
    if axes[0].strides[-1] != 1 or axes[0].size * x.itemsize < 32:
        return None
    if not all(is_run(view.shape, view.strides) and view.align >= VECTOR_BYTES for view in others):
        return None
    return Layout([Source(v, v.strides, v.align) for v in views], row[0].size, axes, row[0].stride)


def packed(sources: Sequence[Source], rows: int, length: int) -> Layout:
    """The layout of rows that lie back to back."""
    return Layout(sources, length, merged([Axis(rows, (length,) * len(sources))]))
