"""What plans and kernels agree on: what is compiled in, and the records of a call's sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE

THREADS = 256

MAX_COUNT = 2**31 - 2**24
"""The most items in a launch, and the largest stride in bytes other than a sample's."""

WIDE = "sample", "slope"
"""The fields of a record that stay 64-bit on the GPU."""


def _kernel(name: str, spec: object) -> Any:
    return resolve_name(f"native_ops_image.kernels.{name}")(spec)


class Strides(NamedTuple):
    """In bytes."""

    sample: Any
    channel: Any
    """From one piece of channels to the next."""
    x: Any
    y: Any = 0
    z: Any = 0

    @staticmethod
    def of(strides: Sequence[int], itemsize: int) -> Strides:
        """From those of a tensor of four dims."""
        sample, channel, y, x = (itemsize * stride for stride in strides)
        return Strides(sample, channel, x, y)


# Windows

KINDS = NEAREST, LINEAR, CUBIC, STRIDED, ADAPTIVE, REFLECT, REPLICATE = range(7)

BY_TAPS, BY_PADDED_TAPS = 0, -1
"""As a divisor: the positions of each window that lie in the input, or in its padding too."""


class Window(NamedTuple):
    """How the forward op reads its input along one dim."""

    kind: Any
    inputs: Any
    outputs: Any
    padding: Any = 0
    """Before the input."""
    length: Any = 1
    stride: Any = 1
    dilation: Any = 1
    divisor: Any = 1
    is_centred: Any = 0
    """In resizing, a pixel's coordinate is that of its middle."""


ENTRY_BYTES = 8
SLOPE_BITS = 24


class Table(NamedTuple):
    """A block's list of taps along one dim, in shared memory. It has a row for each position of the
    block's tile."""

    offset: Any
    rows: Any
    last_start: Any
    """Of a tile. The last one is moved back, so that it is whole."""
    slope: Any
    """Source positions for each target position, with `SLOPE_BITS` after the point."""
    before: Any
    after: Any
    """This and `before` bound how far a tap lies from its target's position times the slope."""


class Batch(NamedTuple):
    """A *unit* is a group of one sample's channels. A block has one tile of several units."""

    blocks: Any
    shared_bytes: Any
    units: Any
    block_units: Any
    pieces: Any
    """Of one pixel's channels."""
    table_shares: Any
    """The threads that write one row of a table."""
    is_transposed: Any
    divides: Any
    is_copy: Any


Combine = Literal["sum", "largest", "chosen"]
"""A weighted sum; the largest tap and its index; or the sum of the taps whose index is the target's
own, which is that one's gradient."""


@dataclass(frozen=True)
class PixelsSpec:
    combine: Combine
    dtype: str
    width: int
    """Channels in a piece."""
    rank: int
    """Spatial dims: 2 or 3. An op of one dim runs as one of two."""
    unroll: int = 1

    @property
    def pieces(self) -> int:
        """Those of a pixel that share one thread's reading of the tables."""
        return min(32 // (self.width * ITEMSIZE[self.dtype]), 4)

    def build(self) -> Any:
        return _kernel("pixels:Pixels", self)


PLANES = 4
"""The channels that a thread of the planes kernel has together."""
SLOT_BYTES = 4 * PLANES


class Lines(NamedTuple):
    """The planes kernel's rows in shared memory, each a slot that describes it and then columns."""

    offset: Any
    pitch: Any
    round_units: Any
    last_origin: Any
    """The last column of the source at which a line may start."""


def slot_of(column: Any) -> Any:
    """One in nine is left empty, so that threads 2, 4 or 8 columns apart use different banks."""
    return 1 + column + (column >> 3)


@dataclass(frozen=True)
class PlanesSpec:
    dtype: str
    width: int
    """Columns in a piece."""
    rank: int
    unroll: int = 1

    def build(self) -> Any:
        return _kernel("planes:Planes", self)


class TeamGrid(NamedTuple):
    blocks: Any
    outputs: Any
    team_bits: Any
    """Log2 of the threads that share an output. `column_bits` is that of those along one row."""
    column_bits: Any
    channel_bits: Any
    """Log2 of the teams whose threads are interleaved."""


@dataclass(frozen=True)
class TeamsSpec:
    combine: Combine
    dtype: str
    kind: int
    """`STRIDED` or `ADAPTIVE`."""

    def build(self) -> Any:
        return _kernel("teams:Teams", self)


# `grid_sample`. A *cell* is the square between four pixels, which are its corners.

ZEROS, BORDER, REFLECTION = range(3)

CHUNK = 32
"""Points in a row of the sorted list that are added up ahead, if they are all in one cell."""
RECORD_BYTES = 16


class Sampling(NamedTuple):
    points: Any
    """Of all samples. The grid's strides have `channel` for the step to a point's y."""
    height: Any
    width: Any
    pieces: Any
    team_bits: Any
    """Log2 of the neighbouring threads that share a point or a pixel."""
    is_nearest: Any
    padding: Any
    aligns_corners: Any


@dataclass(frozen=True)
class SampleSpec:
    dtype: str
    width: int
    for_gradient: bool

    def build(self) -> Any:
        return _kernel("sample:Sample", self)


@dataclass(frozen=True)
class CellsSpec:
    dtype: str
    is_sorted: bool

    def build(self) -> Any:
        return _kernel("cells:Cells", self)


@dataclass(frozen=True)
class CornersSpec:
    dtype: str
    width: int
    of_chunks: bool

    def build(self) -> Any:
        return _kernel("corners:Corners", self)


# Convolutions. A *filter* is the weights of one output channel.


class Extent(NamedTuple):
    """How a depthwise convolution's tiles cover one dim."""

    inputs: Any
    outputs: Any
    first_output: Any
    first_input: Any
    """Where the first tile starts. For the input's gradient, that may be before the image."""


class DepthwiseGrid(NamedTuple):
    blocks: Any
    tiles: Any
    """Of all planes, or for the filters' gradient, of one channel."""
    splits: Any = 0
    """The warps that share a channel in the filters' gradient. Each adds up `chunk` tiles."""
    chunk: Any = 0


Role = Literal["output", "input_gradient", "filter_gradient"]


@dataclass(frozen=True)
class DepthwiseSpec:
    role: Role
    dtype: str
    length: int
    """Of each side of a filter."""
    stride: int
    width: int
    """Columns in a piece of the input. More than one needs a padding of half the length."""

    @property
    def output_width(self) -> int:
        return max(self.width // self.stride, 1)

    @property
    def columns(self) -> int:
        """The outputs across a thread's tile. `rows` are those down it. Two columns of single
        elements share their loads, which repays scattered stores only under a small filter."""
        has_two = self.role == "filter_gradient" or self.length == 3
        return max(self.output_width, 1 + has_two)

    @property
    def rows(self) -> int:
        """More rows share more of their loads, but all the loads must fit in registers."""
        is_light = self.stride == 1 and self.length < 7 and self.width * ITEMSIZE[self.dtype] <= 8
        return 8 if is_light else 4

    def build(self) -> Any:
        return _kernel("depthwise:Depthwise", self)


class SumsGrid(NamedTuple):
    sums: Any
    weights: Any
    """Of one filter."""
    splits: Any
    lanes: Any
    """The sums that a block has, as a power of two. Its other threads share their splits."""


@dataclass(frozen=True)
class FilterSumsSpec:
    dtype: str

    def build(self) -> Any:
        return _kernel("filter_sums:FilterSums", self)


WARP = 32
DEPTHWISE_THREADS = STEM_THREADS = 128
STEM_GRADIENT_BLOCKS = 3
"""On one SM."""

STEM_CHANNELS, STEM_COLUMNS, STEM_TAPS = 64, 32, 16
"""A warp has the sums of so many channels, for so many pixels, or in the gradient so many taps. For
the result, it adds so many taps in each step."""
STEP_BYTES = 2 * STEM_CHANNELS * STEM_TAPS
"""The weights of one step."""
TAP_BYTES = 8
"""An entry of the table that says where each tap reads the image."""
MOST_PADDED_LENGTH = 15
"""Of a filter, along a dim with padding. Each of its rows and columns then has a bit of a word."""

ALONG_PLANES, ALONG_CHANNELS, BY_ELEMENTS = range(3)


class StemGrid(NamedTuple):
    blocks: Any
    pixels: Any
    """Of all samples' results."""
    channels: Any
    """Of the result."""
    taps: Any
    steps: Any
    """The groups into which the taps are cut."""
    access: Any
    """Which way the result moves in vectors, if any."""
    splits: Any = 0
    """The warps that share a sum in the gradient. Each adds up `chunk` pixels."""
    chunk: Any = 0


@dataclass(frozen=True)
class StemSpec:
    dtype: str
    width: int
    """Neighbouring taps in a piece of the input."""
    overlap: bool

    def build(self) -> Any:
        return _kernel("stem.forward:Stem", self)


@dataclass(frozen=True)
class StemFiltersSpec:
    width: int
    overlap: bool

    def build(self) -> Any:
        return _kernel("stem.filters:StemFilters", self)


@dataclass(frozen=True)
class StemGradientSpec:
    dtype: str
    is_last: bool
    """Whether the incoming gradient is channels-last."""

    def build(self) -> Any:
        return _kernel("stem.gradient:StemGradient", self)
