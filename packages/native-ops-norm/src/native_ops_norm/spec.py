"""What the plans and the kernels agree on: what is compiled in, and a call's run-time sizes.

A plan lists the fields of the `Grid` records. The compiled host code reads that list and passes the
records to the GPU by value, so a new shape compiles nothing. A field that ends in `_bits` is the
base-2 logarithm of a count.
"""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.sizes import MAX_CLUSTER, VECTOR_BYTES

DTYPES = "float32", "bfloat16", "float16"

MAX_LENGTH = 2**31 - 2**25
"""The most rows, columns, or elements in one of them. Counters are 32-bit and overshoot by a
step."""

MAX_BLOCK_THREADS = 1024
GRADIENT_THREADS, FROZEN_THREADS = 512, 768
TOTAL_THREADS = 512
TRANSPOSING_THREADS = 256
TRANSPOSING_HEADER_BYTES = 8 * TRANSPOSING_THREADS  # a summary for each

SUMMARY_BYTES = 16
"""Scratch for the summary of one chunk of a row."""

JOIN_BYTES = 256
"""Shared memory in which a block joins two sums."""

# Shared memory ahead of the rows: a cluster's summaries, two joins, and a mailbox. The rows then
# start on a whole line.
JOINS = MAX_CLUSTER * SUMMARY_BYTES
MAILBOX = JOINS + 2 * JOIN_BYTES
HEADER_BYTES = MAILBOX + 128

MAX_DIRECT_SPLITS = 512
"""Up to this many splits, each block reads every chunk's summary. Beyond, a launch combines
them."""

COUNTER_BYTES = 128
"""A line for each of the counters of `waves`, which many blocks read at once."""

Finish = Literal["block", "cluster", "split", "waves"]
"""What joins the work on one row: its block, its cluster of blocks, a second launch, or later
blocks of the same launch."""


class Recipe(NamedTuple):
    """What is computed, wherever the elements lie."""

    kind: Literal["softmax", "log_softmax", "scaled_softmax", "layer", "rms", "group"]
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
    def full_width(self) -> int:
        """The elements that both a load and a store of 16 bytes can take."""
        return VECTOR_BYTES // max(self.itemsize, ITEMSIZE[self.result])

    def loads_vectors(self, width: int) -> bool:
        """Whether `width` elements of an input are a whole load of 16 bytes."""
        return width * self.itemsize == VECTOR_BYTES

    @property
    def widths(self) -> list[int]:
        """The load widths that kernels are compiled for, widest first."""
        return sorted({self.full_width, 4, 1}, reverse=True)

    @property
    def parameters(self) -> int:
        """A norm has a weight, and all but the RMS norm a bias."""
        return {"layer": 2, "group": 2, "rms": 1}.get(self.kind, 0)

    @property
    def statistics(self) -> str:
        """The dtype of the mean and rstd that a norm saves."""
        return self.source if self.kind == "group" else "float32"


@dataclass(frozen=True)
class RowsSpec:
    recipe: Recipe
    width: int
    """Elements that a thread takes together, of which a row's length is a multiple."""
    finish: Finish
    overlap: bool = False
    """Whether a launch may start before the one before it has ended."""
    streams: bool = False
    """The second input has no part in the summary, and is not brought on chip."""
    transposes: bool = False
    """The input's rows lie side by side, and a block reads those of its teams together."""

    @property
    def staged_inputs(self) -> int:
        """The inputs that are copied to shared memory."""
        return self.recipe.inputs - self.streams

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.rows:Rows")(self)


@dataclass(frozen=True)
class ColumnsSpec:
    recipe: Recipe
    width: int
    """Neighbouring columns that a thread takes."""
    unroll: int
    """Rows that a thread holds at once."""
    finish: Finish
    overlap: bool = False

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.columns:Columns")(self)


@dataclass(frozen=True)
class TransposingSpec:
    recipe: Recipe

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.transposing:Transposing")(self)


@dataclass(frozen=True)
class GradientsSpec:
    recipe: Recipe
    width: int
    unroll: int
    """Loads of each input that a thread makes for a row."""
    whole: bool
    """A block sees whole rows, and writes the input's gradient too."""
    overlap: bool = False
    frozen: bool = False
    """It writes only that gradient, and so keeps no sums. The bits are the same."""
    transposes: bool = False
    """As in `RowsSpec`, for the forward op's input."""

    @property
    def threads(self) -> int:
        """Those that an SM has registers for."""
        return FROZEN_THREADS if self.frozen else GRADIENT_THREADS

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.gradients:Gradients")(self)


@dataclass(frozen=True)
class TotalsSpec:
    dtype: str
    planes: int
    """1 for the weight's gradient alone, and 2 with the bias's."""
    overlap: bool = False

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.totals:Totals")(self)


def column_threads(width: int) -> int:
    """Single elements need more threads side by side to fill a sector, and few registers."""
    return 512 if width == 1 else 256


class RowGrid(NamedTuple):
    rows: Any
    length: Any
    blocks: Any
    threads: Any
    lane_bits: Any
    """Log2 of the threads in a *team*, which shares a row: part of a warp, or the whole block."""
    copy_bits: Any
    """Log2 of the threads in a *copy group*, which copies one run of memory: a team, or a warp
    whose teams' rows are adjacent."""
    splits: Any
    """Blocks that share a row."""
    chunk: Any
    """Elements that each of those blocks takes, except the last."""
    buffer_bytes: Any
    """Bytes of shared memory for one input of one copy group."""
    gathered: Any
    """A bit for each input that is fetched element by element: one that is not aligned for the
    kernel's width, repeats its rows, or has gaps between a copy group's rows."""
    first_bytes: Any
    """From the start of the first input to its end."""
    second_bytes: Any
    is_safe: Any
    """As in `_safe_softmax`, a row that is all -inf gives zeros."""


class ChannelGrid(NamedTuple):
    """A group norm's row is a group of channels."""

    groups: Any = 1
    per_group: Any = 1
    lane_bits: Any = 0
    """For the weight gradients, log2 of the threads in a subgroup, which sums a channel
    together."""
    subgroup_bits: Any = 0
    """Log2 of the subgroups that share a channel, each with a partial sum of its own."""
    spans: Any = 1
    """The most chunks that one channel can lie in."""


class ColumnGrid(NamedTuple):
    columns: Any
    """Counted in loads, over all the other dims."""
    lane_bits: Any
    """Log2 of a block's threads that lie side by side. The others take further rows."""
    block_columns: Any
    blocks: Any
    splits: Any
    tiles: Any
    """Tiles that each block walks down."""
    is_safe: Any
    """As in `RowGrid`."""


class TransposingGrid(NamedTuple):
    pixels: Any
    """Of all samples."""
    length: Any
    pitch: Any
    """Bytes from one pixel to the next in shared memory."""
    lane_bits: Any
    """Log2 of a block's pixels."""


class GradientGrid(NamedTuple):
    """A `Level` follows it. Where the kernel `transposes`, that has the number of the input's rows
    that lie side by side, the bytes between such runs of rows, and those between a row's
    elements."""

    rows: Any
    length: Any
    first: Any
    """Bytes from one row of the gradient to the next. `second` is the same for the input."""
    second: Any
    threads: Any
    lanes: Any
    """Threads in a team, which shares a row."""
    across: Any
    """Blocks that share a row."""
    down: Any


class TotalGrid(NamedTuple):
    """The partial sums lie as [part][plane][column]."""

    parts: Any
    columns: Any
    lane_bits: Any


# Cross-entropy: the `losses` and `logits` kernels.

REDUCTIONS = NO_REDUCTION, MEAN, SUM = 0, 1, 2  # aten's numbers

LOSS_THREADS = 256
LOSS_ITEMS = 4 * LOSS_THREADS
"""Those whose losses one block finds."""
LOSS_VECTORS = 2
"""Of a row's gradient, for each thread."""
LOSS_CLASSES = 32
"""Of a pixel's gradient, for each thread: enough to pay for reading its target."""


class LossSettings(NamedTuple):
    items: Any
    classes: Any
    reduction: Any
    ignore_index: Any


@dataclass(frozen=True)
class LossesSpec:
    source: str
    result: str
    """The dtype of the loss and of the classes' weights, which is float32 under autocast."""

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.losses:Losses")(self)


EARLY_GRADIENT_DTYPES = "float32", "bfloat16"
"""Those in which a gradient can be made before it is scaled. In float16 it would underflow."""


class PerItem(NamedTuple):
    """The scratch of a mean loss that is made together with its gradient."""

    shares: Any
    peaks: Any
    logarithms: Any
    """Of the sum of exponentials below the peak."""
    log_p: Any
    """At the target, in the dtype of the logits."""


@dataclass(frozen=True)
class SharesSpec:
    dtype: str
    is_before: bool

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.shares:Shares")(self)


RESCALE_TILE = 4 * LOSS_THREADS
"""The vectors that a block loads before it stores one."""


@dataclass(frozen=True)
class RescaleSpec:
    source: str
    loss: str
    """The dtype of the factor."""

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.rescale:Rescale")(self)


@dataclass(frozen=True)
class LogitGradientSpec:
    source: str
    loss: str
    width: int
    """The pixels that a thread takes together, or 0 where an item's classes are a row."""

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.logits:LogitGradient")(self)


# Batch norm, and channels-last group norm: the kernels of `kernels.batch`.

MAX_PLANE = 2**29 - 2**20
"""The most elements in a channel, whose bytes are counted in 32 bits."""

MAX_CHANNELS = 2**25

PIXEL_THREADS = 256
COMBINE_THREADS = 512

PLANE_JOIN_SLOTS = MAX_CLUSTER * MAX_BLOCK_THREADS // 32
"""Summaries that a cluster of the `planes` kernel joins: one for each warp."""

Stage = Literal["block", "cluster", "summarise", "write"]
"""A block or a cluster does all for its channel. Otherwise one launch summarises, a `CombineSpec`
joins its partial summaries, and a third launch writes the result."""


class BatchRecipe(NamedTuple):
    backward: bool
    dtype: str

    @property
    def inputs(self) -> int:
        """Tensors of the full size that it reads: the input, and then the gradient."""
        return 2 if self.backward else 1

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def full_width(self) -> int:
        return VECTOR_BYTES // self.itemsize


@dataclass(frozen=True)
class PlanesSpec:
    recipe: BatchRecipe
    stage: Stage
    slot_bytes: int
    """What a thread takes together: a vector, or half of one."""
    aligned: bool
    """Every plane starts and ends on a whole slot. If not, a slot is a vector."""
    overlap: bool = False

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.batch.planes:Planes")(self)


@dataclass(frozen=True)
class PixelsSpec:
    recipe: BatchRecipe
    stage: Stage
    width: int
    overlap: bool = False

    @property
    def unroll(self) -> int:
        """Rows that a thread reads at once. Fewer starve memory, and more cost resident blocks."""
        return 8 if self.width == 1 else 4

    @property
    def resident(self) -> int:
        """The most blocks that can share an SM without spilling registers."""
        return 4 if self.width == 1 else 4 - self.recipe.backward - (self.stage == "summarise")

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.batch.pixels:Pixels")(self)


@dataclass(frozen=True)
class CombineSpec:
    recipe: BatchRecipe
    overlap: bool = False

    def build(self) -> Any:
        return resolve_name("native_ops_norm.kernels.batch.combine:Combine")(self)


def plane_header_bytes(stage: Stage) -> int:
    """Shared memory ahead of the planes, for joining summaries of three floats."""
    return 12 * (PLANE_JOIN_SLOTS if stage == "cluster" else 32)


class PerChannel(NamedTuple):
    """The small tensors of a batch norm. Those that a call does not have are None, or null."""

    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    """This and `running_var` are updated in training. Otherwise they are the statistics."""
    running_var: Any = None
    mean: Any = None
    """This and `rstd` are written if the op finds the statistics, and otherwise read."""
    rstd: Any = None
    weight_grad: Any = None
    bias_grad: Any = None
    product_sum: Any = None
    """Of `grad * (x - mean)`. This and `grad_sum` are read if there are `counts`, else written."""
    grad_sum: Any = None
    counts: Any = None
    """A channel's elements on each rank of a `SyncBatchNorm`."""


class BatchSettings(NamedTuple):
    """A *group* is the channels that share statistics: in a batch norm, one."""

    channels: Any
    groups: Any
    count: Any
    """Elements in a group."""
    trains: Any
    """The statistics are those of this batch."""
    summarises: Any
    """The call adds up over each channel."""
    is_group_norm: Any = 0
    narrow_parameters: Any = 0
    """The parameters, their gradients and the running statistics have the input's dtype, and not
    float32."""
    ranks: Any = 0
    """The length of `PerChannel.counts`."""
    parts: Any = 0
    """Partial summaries of each channel. They start the scratch, as [sample][channel][part]."""
    summaries: Any = 0
    """The slots of scratch that those take. The groups' summaries follow."""
    middle_bytes: Any = 0
    """From a channel's first element to one near its middle, among those that share statistics."""


class Strides(NamedTuple):
    """Of a tensor of the full size, in bytes."""

    sample_bytes: Any = 0
    channel_bytes: Any = 0
    row_bytes: Any = 0


class PlaneGrid(NamedTuple):
    """A *slot* is a few aligned bytes. A channel's positions count the slots of all its planes."""

    positions: Any
    plane_bytes: Any
    chunk: Any
    """Positions that a team takes."""
    splits: Any
    """Teams that share a channel."""
    lane_bits: Any
    """Log2 of the threads in a team: part of a warp, or the whole block."""
    threads: Any
    across: Any
    """Blocks side by side, which take different channels."""


class PixelGrid(NamedTuple):
    """A row holds the channels of some pixels, or the small planes of some samples."""

    columns: Any
    rows: Any
    last_columns: Any
    """Columns in a sample's last row, which may hold fewer pixels."""
    lane_bits: Any
    """Log2 of a block's threads that lie side by side. The others take further rows."""
    across: Any
    down: Any
    tiles: Any
    """Tiles of rows in a sample, which the `down` blocks share."""
    samples: Any
    """Those with statistics of their own."""
    area: Any
    """Neighbouring columns of one channel: 1, or a plane's. `magic` and `shift` divide by it."""
    magic: Any
    shift: Any


class CombineGrid(NamedTuple):
    """Each sum joins `runs` runs of `BatchSettings.parts` partial summaries."""

    sums: Any
    runs: Any
    sum_slots: Any
    """Slots of scratch from one sum's first run to the next sum's."""
    run_slots: Any
    weighs: Any = 0
    """The runs are a group's channels, and each is multiplied by its weight."""
    lane_bits: Any = 0
    threads: Any = 0
