"""What plans and kernels agree on: what is compiled in, and the records of a call's sizes."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE, widened
from native_core.kit.integers import round_up
from native_cutedsl.primitives.sizes import VECTOR_BYTES

THREADS = 256
TALLY_THREADS = 1024
STAGED_UNROLL = RUN_UNROLL = 4

MAX_COUNT = 2**31 - 2**24
"""The most pieces in a launch, and the largest stride in bytes. Both are 32-bit, and a thread's
number overshoots by a round of the grid."""

MAX_INDICES = 4
"""Index tensors in one call."""

NEST_DEPTHS = 2, 3, 4
"""The numbers of nested loops that kernels are compiled for."""
STAGED_DEPTH = 3

NO_KEY = -1
"""The key of a value that goes nowhere, such as that of an embedding's `padding_idx`."""

Kind = Literal["sum", "mean", "amax", "amin", "last"]
"""How the values that go to one place are combined. `last` is a plain write, in a fixed order."""


def unroll_for(piece_bytes: int, pieces: int = 1) -> int:
    """The places that one thread serves. More would cost registers, and so threads in flight."""
    return 2 if piece_bytes == VECTOR_BYTES or pieces > 1 else 4


def _kernel(name: str, spec: object) -> Any:
    return resolve_name(f"native_ops_index.kernels.{name}")(spec)


# Walking a dense tensor together with its indices


class NestShape(NamedTuple):
    depth: int
    indices: int
    index_dtype: str


class Loop(NamedTuple):
    """One of the nested loops, with its stride in each tensor. Those of indices are in bytes."""

    size: Any
    magic: Any
    shift: Any
    table: Any = 0
    dense: Any = 0
    first_index: Any = 0
    second_index: Any = 0
    third_index: Any = 0
    fourth_index: Any = 0


class IndexedDim(NamedTuple):
    """A dim of the table in which an index chooses the position."""

    size: Any
    stride: Any
    wrap: Any
    """What is added to a negative index: the size, or 0 if such an index is an error."""


@dataclass(frozen=True)
class PiecesSpec:
    nest: NestShape
    piece_bytes: int
    pieces: int
    """Of each row, for one thread: see `Recipe.pieces`."""
    writes_table: bool
    is_optional: ClassVar[bool] = True

    def build(self) -> Any:
        return _kernel("pieces:Pieces", self)


MOST_SHARED = 4 * THREADS
"""The indices that one block of the `bands` kernel may have."""


@dataclass(frozen=True)
class BandsSpec:
    index_dtype: str
    is_optional: ClassVar[bool] = True

    def build(self) -> Any:
        return _kernel("bands:Bands", self)


@dataclass(frozen=True)
class KeysSpec:
    nest: NestShape

    def build(self) -> Any:
        return _kernel("keys:Keys", self)


@dataclass(frozen=True)
class TallySpec:
    nest: NestShape
    dtype: str
    is_optional: ClassVar[bool] = True

    def build(self) -> Any:
        return _kernel("tally:Tally", self)


# Rows of the table in shared memory


class StagedRows(NamedTuple):
    """A block has a *group* of rows, which all have the same indices."""

    blocks: Any
    threads: Any
    group: Any
    rows: Any
    """In the innermost loop, which is cut into groups."""
    table_pitch: Any
    dense_pitch: Any
    """This and `table_pitch` are the bytes between a group's rows."""
    count: Any
    """Indices in a row."""
    index_step: Any
    dense_step: Any
    """This and `index_step` are the bytes between neighbours in a row."""
    fill_low: Any = 0
    fill_high: Any = 0
    """The two words of the value that is written if there is no dense tensor."""


@dataclass(frozen=True)
class StagedSpec:
    itemsize: int
    piece_bytes: int
    index_dtype: str
    writes_table: bool
    is_optional: ClassVar[bool] = True

    def build(self) -> Any:
        return _kernel("staged:Staged", self)


# Combining runs of equal keys


class Recipe(NamedTuple):
    """What a thread computes, wherever the elements lie."""

    kind: Kind
    dtype: str
    """`last` only moves bytes, so it has `uint8`."""
    piece_bytes: int
    pieces: int = 1
    """Where rows cannot move as vectors, a thread takes several narrow pieces of each, which share
    the work on the key."""

    @property
    def width(self) -> int:
        return self.piece_bytes // ITEMSIZE[self.dtype]

    @property
    def fields(self) -> list[str]:
        """The dtypes in a piece's accumulator. A mean ends with a count, and `last` with a flag."""
        if self.kind == "last":
            return ["int32"] * (max(self.piece_bytes // 4, 1) + 1)
        is_paired = self.dtype == "float32" and self.kind in ("sum", "mean")
        numbers = [widened(self.dtype)] * self.width * (1 + is_paired)
        return numbers + ["int32"] * (self.kind == "mean")

    @property
    def blocks_per_sm(self) -> int:
        """With more, a thread would have too few registers."""
        return 3 if self.pieces == 1 else 2

    @property
    def slot_bytes(self) -> int:
        """Of a thread's accumulators in memory."""
        return round_up(self.pieces * sum(ITEMSIZE[dtype] for dtype in self.fields), VECTOR_BYTES)


class RunGrid(NamedTuple):
    """A block is `slices` by `lanes` threads. Each has one column of a `chunk` of the list."""

    count: Any
    """Entries in the sorted list."""
    chunk: Any
    slices: Any
    blocks: Any
    """Along the list."""
    columns: Any
    lanes: Any
    tiles: Any
    """Blocks across the columns."""


class RunOptions(NamedTuple):
    key_bytes: Any
    """A key times this is the offset of its row in the table."""
    include_self: Any
    row_pieces: Any
    """Along the first column axis. A thread's pieces are spread evenly over it."""
    table_step: Any
    values_step: Any
    """This and `table_step` are the bytes between a thread's pieces."""
    bag_itemsize: Any = 0
    weight_stride: Any = 0


RunSource = Literal["values", "bags", "partials"]


@dataclass(frozen=True)
class RunsSpec:
    recipe: Recipe
    source: RunSource
    overlap: bool

    def build(self) -> Any:
        return _kernel("runs:Runs", self)


# Ops with a kernel of their own


class BagSizes(NamedTuple):
    bags: Any
    offsets: Any
    """One more than `bags` under `include_last_offset`."""
    indices: Any
    rows: Any
    """Of the table."""
    row_stride: Any
    weight_stride: Any
    """This and `row_stride` are in bytes."""
    padding: Any
    is_mean: Any


@dataclass(frozen=True)
class BagsSpec:
    dtype: str
    piece_bytes: int
    index_dtype: str

    def build(self) -> Any:
        return _kernel("bags:Bags", self)


class Turn(NamedTuple):
    """A loop whose position `n` reads the input's position `start + step * n`, modulo the size."""

    size: Any
    magic: Any
    shift: Any
    stride: Any = 0
    start: Any = 0
    step: Any = 1


@dataclass(frozen=True)
class RotateSpec:
    depth: int
    piece_bytes: int
    element_bytes: int
    """Elements of this size are reversed within a piece. `piece_bytes` leaves it as it is."""
    is_optional: ClassVar[bool] = True

    def build(self) -> Any:
        return _kernel("rotate:Rotate", self)
