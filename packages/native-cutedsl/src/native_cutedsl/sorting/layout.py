"""A tensor as rows along one dim, and the records that tell a kernel where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, along, merged
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div
from native_core.kit.plan import View
from native_cutedsl.primitives.sizes import Level, levels_of, table
from native_cutedsl.sorting.spec import Rows, Teams


class RowLayout(NamedTuple):
    """The rows along one dim. Each axis has a stride in the input, and one in the outputs."""

    dtype: str
    row: Axis
    batch: tuple[Axis, ...]

    @staticmethod
    def of(x: View, dim: int, strides: Sequence[int], out_strides: Sequence[int]) -> RowLayout:
        """Neighbouring rows are neighbours in the input's memory too."""
        row, batch = along(dim, x.shape, strides, out_strides)
        return RowLayout(x.dtype, row, merged(sorted(batch, key=lambda axis: axis.stride)))

    @property
    def rows(self) -> int:
        return prod(axis.size for axis in self.batch)

    @property
    def is_interleaved(self) -> bool:
        """Whether neighbouring rows are closer than a row's elements."""
        return bool(self.batch) and 0 < self.batch[0].stride < self.row.stride

    @property
    def has_contiguous_output(self) -> bool:
        """Whether the rows lie back to back in the outputs, in the order of their numbers."""
        axes = merged(Axis(axis.size, (axis.out_stride,)) for axis in (self.row, *self.batch))
        return len(axes) == 1 and axes[0].stride == 1

    def records(self) -> tuple[Rows, list[Level]]:
        size = ITEMSIZE[self.dtype]
        rows = Rows(self.rows, self.row.size, self.row.stride * size, self.row.out_stride)
        return rows, levels_of(self.batch, size, 1)

    def team_table(self, count: int, lanes: int, items: int, nbytes: int) -> list[int]:
        """The table of a `TeamGrid`, for teams that each need `nbytes` of shared memory."""
        (rows, levels), across = self.records(), self.is_interleaved
        teams = Teams(count, lanes, items, team_pitch(nbytes), int(across))
        return table(rows, teams, Level.of(count if across else lanes), *levels)


def team_pitch(nbytes: int) -> int:
    """An odd number of vectors, so that teams which move their rows together use other banks."""
    return (ceil_div(nbytes, 16) | 1) * 16
