"""Everything that is compiled into a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.sizes import MOST_CLUSTER, VECTOR_BYTES

DTYPES = "float32", "bfloat16", "float16"

MOST = 2**31 - 2**25
"""Rows, columns, or elements in one of them. Counters are 32-bit and overshoot by a step."""

MOST_BLOCK_THREADS = 1024
GRADIENT_THREADS = 512
TOTAL_THREADS = 512

SUMMARY_BYTES = 16
"""Scratch for the summary of one piece of a row."""

JOIN_BYTES = 256
"""Shared memory in which a block joins two sums."""

# Shared memory ahead of the rows: a cluster's summaries, two joins, and a mailbox. The rows then
# start on a whole line.
JOINS = MOST_CLUSTER * SUMMARY_BYTES
MAILBOX = JOINS + 2 * JOIN_BYTES
HEADER_BYTES = MAILBOX + 128

MOST_GATHERED = 512
"""Each block of a split row reads every piece's summary. More are first merged by a launch."""

Finish = Literal["block", "cluster", "split"]
"""What joins the work on one row: its block, its cluster of blocks, or a second launch."""


class Recipe(NamedTuple):
    """What is computed, wherever the elements lie."""

    kind: Literal["softmax", "log_softmax", "layer", "rms", "group"]
    backward: bool
    source: str
    """The dtype of the inputs and the weights."""
    result: str

    @property
    def inputs(self) -> int:
        """Tensors of the full size that it reads."""
        return 2 if self.backward else 1

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.source]

    @property
    def vector(self) -> int:
        """The elements that both a load and a store of 16 bytes can take."""
        return VECTOR_BYTES // max(self.itemsize, ITEMSIZE[self.result])

    def loads_vectors(self, width: int) -> bool:
        """Whether so many elements of an input are a whole load of 16 bytes."""
        return width * self.itemsize == VECTOR_BYTES

    @property
    def widths(self) -> list[int]:
        """What a thread can take together, widest first."""
        return sorted({self.vector, 4, 1}, reverse=True)

    @property
    def parameters(self) -> int:
        """A norm has a weight, and all but the RMS norm a bias."""
        return {"layer": 2, "group": 2, "rms": 1}.get(self.kind, 0)

    @property
    def statistics(self) -> str:
        """The dtype of the mean and rstd that a norm saves."""
        return self.source if self.kind == "group" else "float32"


class _Spec:
    def build(self) -> Any:
        name = type(self).__name__.removesuffix("Spec")
        return resolve_name(f"native_ops_norm.kernels.{name.lower()}:{name}")(self)


@dataclass(frozen=True)
class RowsSpec(_Spec):
    recipe: Recipe
    width: int
    """Elements that a thread takes together, of which a row's length is a multiple."""
    finish: Finish
    overlap: bool = False
    """Whether a launch may start before the one before it has ended."""
    streams: bool = False
    """The second input has no part in the summary, and is not brought on chip."""

    @property
    def held(self) -> int:
        """The inputs that are."""
        return self.recipe.inputs - self.streams


@dataclass(frozen=True)
class ColumnsSpec(_Spec):
    recipe: Recipe
    width: int
    """Neighbouring columns that a thread takes."""
    depth: int
    """Rows that it holds at once."""
    finish: Finish
    overlap: bool = False


@dataclass(frozen=True)
class GradientsSpec(_Spec):
    recipe: Recipe
    width: int
    slots: int
    """Loads of each input that a thread makes for a row."""
    whole: bool
    """A block sees whole rows, and writes the input's gradient too."""
    overlap: bool = False


@dataclass(frozen=True)
class TotalsSpec(_Spec):
    dtype: str
    planes: int
    """The weight's gradient, and if there are two, the bias's."""
    overlap: bool = False


def column_threads(width: int) -> int:
    """Single elements need more threads side by side to fill a sector, and few registers."""
    return 512 if width == 1 else 256


class RowGrid(NamedTuple):
    rows: Any
    length: Any
    blocks: Any
    threads: Any
    lane_bits: Any
    """A *team* of so many threads shares a row. It is part of a warp, or the whole block."""
    crew_bits: Any
    """A *crew* copies a run of memory. It is a team, or a warp whose teams' rows adjoin."""
    pieces: Any
    """Blocks that share a row."""
    piece: Any
    """Elements in each but the last."""
    room: Any
    """Bytes of shared memory for one input of one crew."""
    gathered: Any
    """A bit for each input that is fetched element by element: one that is not aligned for the
    kernel's width, repeats its rows, or has gaps between a crew's rows."""
    first: Any
    """Bytes from the start of the first input to its end."""
    second: Any


class ChannelGrid(NamedTuple):
    """A group norm's row is a group of channels."""

    groups: Any = 1
    per_group: Any = 1
    lane_bits: Any = 0
    """For the weight gradients, so many threads sum a channel together..."""
    way_bits: Any = 0
    """...and so many such sets of threads share it, each with a partial sum of its own."""
    spans: Any = 1
    """The most pieces that one channel can lie in."""


class ColumnGrid(NamedTuple):
    columns: Any
    """Counted in loads, over all the other dims."""
    lane_bits: Any
    """Threads of a block that lie side by side. The others take further rows."""
    block_columns: Any
    blocks: Any
    splits: Any
    tiles: Any
    """That each block walks down."""


class GradientGrid(NamedTuple):
    rows: Any
    length: Any
    first: Any
    """Bytes from one row of the gradient to the next."""
    second: Any
    threads: Any
    lanes: Any
    """A team of so many threads shares a row."""
    across: Any
    """Blocks that share a row."""
    down: Any


class TotalGrid(NamedTuple):
    """The partial sums lie as [part][plane][column]."""

    parts: Any
    columns: Any
    lane_bits: Any
