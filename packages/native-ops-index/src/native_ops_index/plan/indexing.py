"""One description of every way to index a table, and of the loops that walk it.

Each function that makes one returns None for arguments that aten would refuse, or that are empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from native_core.kit.axes import Axis, by_stride, merged
from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import gcd, greatest
from native_core.kit.plan import Decline, Reference, View
from native_cutedsl.primitives.sizes import VECTOR_BYTES, reciprocal, table
from native_ops_index.spec import (
    MAX_COUNT,
    MAX_INDICES,
    NEST_DEPTHS,
    IndexedDim,
    Loop,
    NestShape,
)

INDEX_DTYPES = "int64", "int32"

UNSUITED = Decline("the arguments are empty or invalid, or an index is a mask")
TOO_INTRICATE = Decline("there are too many dims or index tensors, or their dtypes are mixed")
TOO_LARGE = Decline("a size or a stride does not fit 32 bits")

# An `Axis` here has its stride in the table, then in the dense tensor, and then in each index.
TABLE, DENSE, INDICES = 0, 1, slice(2, None)


class Index(NamedTuple):
    view: View
    strides: tuple[int, ...]
    """Along each dim of the dense tensor."""
    size: int
    stride: int
    """This and `size` are those of the table's dim that it indexes."""


class Indexing(NamedTuple):
    shape: tuple[int, ...]
    """Of the dense tensor."""
    table_strides: tuple[int, ...]
    """Along each dim of the dense tensor. It is 0 where only the indices move through the table."""
    indices: tuple[Index, ...]
    wraps: bool = False
    """A negative index counts from the end."""

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def axes(self, dense_strides: Sequence[int]) -> list[Axis]:
        """One for each dim of more than one element, from the last to the first."""
        strides = self.table_strides, dense_strides, *(index.strides for index in self.indices)
        dims = zip(self.shape, *strides, strict=True)
        return [Axis(size, tuple(steps)) for size, *steps in dims if size != 1][::-1]


def by_slices(x: View, dim: int, index: View) -> Indexing | None:
    """As in `index_select`: a list of positions along one dim."""
    if not _suits(x, index) or not -len(x.shape) <= dim < len(x.shape) or len(index.shape) != 1:
        return None
    dim %= len(x.shape)
    strides = _with([0] * len(x.shape), dim, index.strides[0])
    chosen = Index(index, strides, x.shape[dim], x.strides[dim])
    return Indexing(_with(x.shape, dim, index.shape[0]), _with(x.strides, dim, 0), (chosen,))


def by_elements(x: View, dim: int, index: View) -> Indexing | None:
    """As in `gather`: a position along one dim for each element."""
    rank = len(x.shape)
    if not _suits(x, index) or not -rank <= dim < rank or len(index.shape) != rank:
        return None
    dim %= rank
    if any(d != dim and index.shape[d] > x.shape[d] for d in range(rank)):
        return None
    chosen = Index(index, index.strides, x.shape[dim], x.strides[dim])
    return Indexing(index.shape, _with(x.strides, dim, 0), (chosen,))


def by_subscripts(x: View, subscripts: Sequence[View | None]) -> Indexing | None:
    """As in `x[:, i, j]`. The indices broadcast together, and their dims replace those that they
    index. If those are not neighbours, the new dims come first."""
    given = {dim: index for dim, index in enumerate(subscripts) if index is not None}
    if not given or len(subscripts) > len(x.shape) or not _suits(x, *given.values()):
        return None
    rank = max(len(index.shape) for index in given.values())
    padded = [(*[1] * (rank - len(index.shape)), *index.shape) for index in given.values()]
    new = [greatest(*sizes) for sizes in zip(*padded, strict=True)]
    others = [dim for dim in range(len(x.shape)) if dim not in given]
    place = min(given) if max(given) - min(given) < len(given) else 0

    def around(middle: Sequence[int], numbers: Sequence[int]) -> tuple[int, ...]:
        rest = [numbers[dim] for dim in others]
        return (*rest[:place], *middle, *rest[place:])

    indices = []
    for dim, index in given.items():
        if (strides := broadcast_strides(index, new)) is None:
            return None
        strides = around(strides, [0] * len(x.shape))
        indices.append(Index(index, strides, x.shape[dim], x.strides[dim]))
    return Indexing(around(new, x.shape), around([0] * rank, x.strides), tuple(indices), True)


def broadcast_strides(view: View, shape: Sequence[int]) -> tuple[int, ...] | None:
    """Those of the view when it is expanded to `shape`, if it can be."""
    if (missing := len(shape) - len(view.shape)) < 0:
        return None
    dims = list(zip(view.shape, view.strides, shape[missing:], strict=True))
    if any(own != size and own != 1 for own, _, size in dims):
        return None
    return (*[0] * missing, *(stride if own == size else 0 for own, stride, size in dims))


def overlaps_itself(x: View) -> bool:
    """Also true of the rare layouts whose dims interleave without meeting."""
    reach = 0
    for axis in by_stride(x.shape, x.strides):
        if axis.stride <= reach:
            return True
        reach += (axis.size - 1) * axis.stride
    return False


def _suits(x: View, *indices: View) -> bool:
    is_integer = all(index.dtype in INDEX_DTYPES for index in indices)
    return is_integer and all(view.numel > 0 for view in (x, *indices))


def _with(numbers: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    return (*numbers[:dim], value, *numbers[dim + 1 :])


# From axes to a kernel's loops


def is_column(axis: Axis) -> bool:
    """Along it the indices stay the same, and no two elements share a place in the table."""
    return all(stride == 0 for stride in axis.strides[INDICES]) and axis.strides[TABLE] != 0


def is_row(axis: Axis) -> bool:
    """A column axis that is one run of memory on both sides, so that it can move as vectors."""
    return is_column(axis) and axis.strides[TABLE] == 1 and axis.strides[DENSE] == 1


def widest_piece(indexing: Indexing, axes: Sequence[Axis], itemsize: int, align: int) -> int:
    """In bytes, along the first axis. `align` holds for both tensors."""
    if not axes or not is_row(axes[0]):
        return itemsize
    strides = [axis.strides[side] for axis in axes[1:] for side in (TABLE, DENSE)]
    elements = gcd(axes[0].size, *strides, *(index.stride for index in indexing.indices))
    return gcd(elements * itemsize, align, VECTOR_BYTES)


def in_pieces(axes: Sequence[Axis], width: int) -> tuple[Axis, ...]:
    """The first axis takes `width` elements at a step."""
    if width == 1:
        return tuple(axes)
    row, *rest = axes
    return merged([Axis(row.size // width, tuple(width * step for step in row.strides)), *rest])


def loop_of(size: int, *strides: int) -> Loop:
    return Loop(size, *reciprocal(size), *strides)


class NestLayout(NamedTuple):
    """What a kernel that walks a nest is given."""

    shape: NestShape
    indices: list[Reference | None]
    total: int
    sizes: list[int]


def lay_out_nest(
    indexing: Indexing, axes: Sequence[Axis], itemsize: int, key_unit: int = 0
) -> NestLayout | Decline:
    """The table's strides are given in bytes, or else in keys of `key_unit` elements."""
    views = [index.view for index in indexing.indices]
    dtype, is_alone = views[0].dtype, len(views) == 1
    has_kernel = is_alone or all(view.dtype == "int64" for view in views)
    if len(axes) > NEST_DEPTHS[-1] or len(views) > MAX_INDICES or not has_kernel:
        return TOO_INTRICATE
    depth = max(len(axes), NEST_DEPTHS[0]) if is_alone else NEST_DEPTHS[-1]

    def in_table(stride: int) -> int:
        return stride // key_unit if key_unit else stride * itemsize

    count, loops = prod(axis.size for axis in axes), []
    dims = [
        IndexedDim(i.size, in_table(i.stride), i.size * indexing.wraps) for i in indexing.indices
    ]
    for size, (along_table, along_dense, *along_indices) in axes:
        steps = [stride * ITEMSIZE[dtype] for stride in along_indices]
        loops.append((size, in_table(along_table), along_dense * itemsize, *steps))
    if greatest(count, *table(*loops, *dims)) > MAX_COUNT:
        return TOO_LARGE
    records = [loop_of(*loop) for loop in (*loops, *[(1,)] * (depth - len(loops)))]
    references: list[Reference | None] = [*views, *[None] * (MAX_INDICES - len(views))]
    return NestLayout(
        NestShape(depth, len(views), dtype), references, count, table(*records, *dims)
    )
