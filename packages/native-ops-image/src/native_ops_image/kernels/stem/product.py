"""What a stem and its gradient share: where a pixel's taps are, and the tensor cores' product.

Taps are numbered along the filter's rows, then down them, and then through the image's channels. A
tap and a pixel each have a word of bits, and the tap is read only if they have no bit in common.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, Uint32

from native_cutedsl.launch import read_records
from native_cutedsl.primitives.loops import split_by
from native_cutedsl.primitives.memory import Word, Words, advance, load_input
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import compute, emit, larger, select, smaller
from native_ops_image.kernels.tables import Tensor
from native_ops_image.spec import MOST_PADDED_LENGTH, WIDE, StemGrid, Strides, Window

OWN = 8
"""A lane's sums are for so many neighbouring channels, and so many pixels or taps."""

# The lower bits stand for the filter's columns, and then its rows.
_NO_TAP, _NO_PIXEL = 1 << 30, -(1 << 31)

Tile = list[list[Float32]]
"""A lane's sums, by channel."""


class StemJob(NamedTuple):
    image: Tensor
    weights: Tensor
    result: Tensor
    """In the gradient, these two are their gradients."""
    scratch: Any
    grid: StemGrid
    windows: tuple[Window, ...]
    lengths: tuple[Level, ...]
    """The filter's columns and rows."""
    columns: Level
    pixels: Level
    """Of one sample's result."""
    tiles: Level
    """Of the result's channels."""


def read_job(starts: Sequence[Int64], scratch: Int64, sizes: Int64) -> StemJob:
    records = read_records(sizes, [*[Strides] * 3, StemGrid, *[Window] * 2, *[Level] * 5], WIDE)
    image, weights, result = map(Tensor, starts, records)
    windows, lengths = tuple(records[4:6]), tuple(records[6:8])
    return StemJob(image, weights, result, scratch, records[3], windows, lengths, *records[8:])


class Origin(NamedTuple):
    """The first tap of a pixel's window."""

    address: Int64
    bits: Int32
    """Those of the filter's columns and rows that lie in the padding."""


class Entry(NamedTuple):
    offset: Int32
    """A tap's bytes from the origin."""
    bits: Int32


def origin_of(job: StemJob, pixel: Int32) -> Origin:
    """Pixels are numbered through all the samples."""
    sample, place = split_by(job.pixels, pixel)
    row, column = split_by(job.columns, place)
    address, bits = job.image.pixel(sample), Int32(_NO_TAP)
    for dim, (window, position) in enumerate(zip(job.windows, (column, row), strict=True)):
        start = position * window.stride - window.padding
        address += Int64(start) * Int64(job.image.step(dim))
        inside = _bits_below(window.inputs - start) ^ _bits_below(-start)
        bits |= (inside ^ (1 << MOST_PADDED_LENGTH) - 1) << dim * MOST_PADDED_LENGTH
    return Origin(address, select(pixel < job.grid.pixels, bits, -1))


def _bits_below(position: Int32) -> Int32:
    return (Int32(1) << smaller(larger(position, 0), MOST_PADDED_LENGTH)) - 1


def entry_of(job: StemJob, tap: Int32) -> Entry:
    bits = Int32(_NO_PIXEL)
    for dim, (window, position) in enumerate(zip(job.windows, _place(job, tap), strict=False)):
        bits |= select(window.padding > 0, Int32(1) << position + dim * MOST_PADDED_LENGTH, 0)
    offset = offset_of(job, tap, job.image.strides)
    return Entry(offset, select(tap < job.grid.taps, bits, _NO_TAP))


def offset_of(job: StemJob, tap: Int32, strides: Strides) -> Int32:
    """A tap's bytes from the first, in the image or in the weights."""
    column, row, channel = _place(job, tap)
    return column * strides.x + row * strides.y + channel * strides.channel


def _place(job: StemJob, tap: Int32) -> tuple[Int32, Int32, Int32]:
    line, column = split_by(job.lengths[0], tap)
    channel, row = split_by(job.lengths[1], line)
    return column, row, channel


def gather(origin: Origin, entry: Entry, width: int = 1, fill: Word = 0) -> Words:
    address = advance(origin.address, entry.offset, Int32(1))
    return load_input(address, 2 * width, (origin.bits & entry.bits) == 0, fill)


def in_result(job: StemJob, pixel: Int32, channel: Int32) -> Int64:
    """A sample's rows follow one another, so its pixels count as one row."""
    sample, place = split_by(job.pixels, pixel)
    return advance(job.result.pixel(sample, [place]), channel, job.result.strides.channel)


def in_pairs(words: Words, half: int = 0) -> Words:
    """The lower or the upper half of each word, two to a word."""
    choice = 0x7632 if half else 0x5410
    return [compute("prmt.b32", Uint32, *words[k : k + 2], choice) for k in range(0, len(words), 2)]


def add_products(sums: Tile, rows: Sequence[Words], columns: Sequence[Words], dtype: str) -> Tile:
    """A warp's product of 64 rows and 32 columns, each of 16 terms.

    A lane gives four terms, in two words, of each of `OWN` rows and of four columns. A quad has
    the same rows and columns, and all their terms. It gets the sums of its own rows, and its lane
    `t` gets those of the columns of quads `2t` and `2t + 1`, by turns.
    """
    kind, held = {"float16": "f16", "bfloat16": "bf16"}[dtype], "{$0, $1, $2, $3}"
    opcode = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    text = f"{opcode} {held}, {{$4, $5, $6, $7}}, {{$8, $9}}, {held};"
    sums = [list(row) for row in sums]
    for k, column in enumerate(columns):
        pair = slice(2 * k, 2 * k + 2)
        for row in range(0, OWN, 2):
            (upper, lower), (first, second) = sums[row : row + 2], rows[row : row + 2]
            factors = first[0], second[0], first[1], second[1], *column
            found = emit(text, [Float32] * 4, *factors, *upper[pair], *lower[pair], updates=True)
            upper[pair], lower[pair] = found[:2], found[2:]
    return sums
