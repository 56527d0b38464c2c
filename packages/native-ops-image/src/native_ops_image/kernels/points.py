"""What the kernels of `grid_sample` share: their arguments, and where a point of the grid lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import read_records
from native_cutedsl.primitives.elements import unpack
from native_cutedsl.primitives.loops import split_by, when
from native_cutedsl.primitives.memory import Where, advance, load_input
from native_cutedsl.primitives.sizes import Level
from native_cutedsl.ptx import compute, select
from native_ops_image.kernels.tables import Tensor
from native_ops_image.spec import REFLECTION, WIDE, ZEROS, Sampling, Strides

CORNERS = (0, 0), (1, 0), (0, 1), (1, 1)
"""Steps along x and y from a cell's first corner."""

_FAR, _OUTSIDE = 2.0**30, -100.0


class PointJob(NamedTuple):
    image: Tensor
    """The input, or its gradient."""
    grid: Tensor
    values: Tensor
    """The output or its gradient, with one dim for a sample's points."""
    sizes: Sampling
    columns: Level
    """Of the grid."""
    points: Level
    cells: Level
    pixels: Level
    """This and the two before it count those of one sample."""
    image_columns: Level
    groups: Level
    """Of pieces, one for each thread of a team."""


def read_job(starts: Sequence[Int64], sizes: Int64) -> PointJob:
    records = read_records(sizes, [*[Strides] * 3, Sampling, *[Level] * 6], WIDE)
    image, grid, values = map(Tensor, starts, records)
    return PointJob(image, grid, values, *records[3:])


class Coordinate(NamedTuple):
    low: Int32
    """The pixel at or before the point. It may lie outside the image."""
    weights: tuple[Float32, Float32]
    """Of that pixel and the next."""
    slope: Float32
    """Pixels for each unit of the grid."""


class Point(NamedTuple):
    sample: Int32
    number: Int32
    """In its sample."""
    x: Coordinate
    y: Coordinate


def locate(job: PointJob, number: Int32, dtype: str, for_gradient: bool) -> Point:
    sample, own = split_by(job.points, number)
    row, column = split_by(job.columns, own)
    addresses = job.grid.pieces(job.grid.pixel(sample, [column, row]), [Int32(0), Int32(1)])
    values = [unpack(load_input(at, ITEMSIZE[dtype]), dtype, 1)[0] for at in addresses]
    x, y = (
        _coordinate(job.sizes, value, size, for_gradient)
        for value, size in zip(values, (job.sizes.width, job.sizes.height), strict=True)
    )
    return Point(sample, own, x, y)


def _coordinate(sizes: Sampling, value: Float32, size: Int32, for_gradient: bool) -> Coordinate:
    """With aten's roundings. One that is huge or NaN ends outside the image, or on its border."""
    span, edge = Float32(size - sizes.aligns_corners), Float32(sizes.aligns_corners - 1)
    at, slope = 0.5 * cute.math.fma(value + 1.0, span, edge), 0.5 * span

    def reflect(state: Any) -> Any:
        distance = at - 0.5 * edge
        length = compute("abs.f32", Float32, distance)
        turns = compute("cvt.rmi.f32.f32", Float32, length / span)
        rest, is_odd = cute.math.fma(-turns, span, length), (_whole(turns) & 1) != 0
        reflected = select(is_odd, span - rest, rest) + 0.5 * edge
        return select(span > 0.0, reflected, 0.0), select(is_odd ^ (distance < 0.0), -slope, slope)

    def clip(state: Any) -> Any:
        at, slope = state
        last = Float32(size - 1)
        clipped = compute("min.f32", Float32, compute("max.f32", Float32, at, Float32(0)), last)
        if for_gradient:  # aten's output puts a NaN on the border, but its gradient nowhere
            clipped = select(at != at, at, clipped)
        return clipped, select((at <= 0.0) | (at >= last), 0.0, slope)

    state = when(sizes.padding == REFLECTION, reflect, (at, slope))
    placed, slope = when(sizes.padding != ZEROS, clip, state)
    placed = select(compute("abs.f32", Float32, placed) < _FAR, placed, _OUTSIDE)
    placed = select(sizes.is_nearest != 0, compute("cvt.rni.f32.f32", Float32, placed), placed)
    low = compute("cvt.rmi.f32.f32", Float32, placed)
    return Coordinate(_whole(low), ((low + 1.0) - placed, placed - low), slope)


def _whole(number: Float32) -> Int32:
    """Unlike a cast, this is defined for any value."""
    return compute("cvt.rzi.s32.f32", Int32, number)


def is_within(position: Int32, size: Int32) -> Boolean:
    return (position >= 0) & (position < size)


class Channels(NamedTuple):
    """Reading and finding one piece of a pixel's or a point's channels."""

    dtype: str
    width: int

    def address(self, tensor: Tensor, start: Int64, piece: Int32, channel: int = 0) -> Int64:
        return advance(start, piece * self.width + channel, tensor.strides.channel)

    def load(self, tensor: Tensor, start: Int64, piece: Int32, where: Where = None) -> list[Any]:
        nbytes = self.width * ITEMSIZE[self.dtype]
        words = load_input(self.address(tensor, start, piece), nbytes, where)
        return unpack(words, self.dtype, self.width)
