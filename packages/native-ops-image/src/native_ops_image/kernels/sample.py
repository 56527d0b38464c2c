"""`grid_sample`, and its gradient for the grid. Both read the four corners of each point's cell.

A team shares a point, so that it reads whole sectors of a channels-last image, and a warp writes
whole sectors of each of the output's planes.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import put
from native_cutedsl.primitives.joins import Fields, adding
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import advance, store_global
from native_cutedsl.ptx import select, smaller
from native_ops_image.kernels.points import (
    CORNERS,
    Channels,
    Point,
    PointJob,
    is_within,
    locate,
    read_job,
)
from native_ops_image.spec import THREADS, SampleSpec

_SUM = adding(Float32)


class Corner(NamedTuple):
    address: Int64
    counts: Boolean
    weight: Float32


class Sample:
    def __init__(self, spec: SampleSpec) -> None:
        self.spec, self.channels = spec, Channels(spec.dtype, spec.width)

    @cute.jit
    def __call__(
        self,
        image: Int64,
        grid: Int64,
        values: Int64,
        grid_gradient: Int64,
        sizes: Int64,
        stream: CUstream,
    ) -> None:
        job = read_job((image, grid, values), sizes)
        self.points(job, grid_gradient).launch(
            grid=(cute.ceil_div(job.sizes.points << job.sizes.team_bits, THREADS), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def points(self, job: PointJob, grid_gradient: Int64) -> None:
        self.serve_point(job, grid_gradient)

    def serve_point(self, job: PointJob, grid_gradient: Int64) -> None:
        thread, team = block.index() * THREADS + block.thread(), Int32(1) << job.sizes.team_bits
        number, lane = thread >> job.sizes.team_bits, thread & (team - 1)
        exists = number < job.sizes.points
        point = locate(
            job, smaller(number, job.sizes.points - 1), self.spec.dtype, self.spec.for_gradient
        )
        corners = [_corner(job, point, *steps) for steps in CORNERS]
        values = job.values.pixel(point.sample, [point.number])
        walk = Walk(
            lane, select(exists, job.sizes.pieces, 0), team, 2 if self.spec.width > 1 else 4
        )
        if not self.spec.for_gradient:
            sweep(walk, partial(self.blend, job, corners, values), ())
            return
        products = sweep(walk, partial(self.multiply, job, corners, values), [Float32(0)] * 4)
        # An infinite gradient must not meet the zeros that stand for a corner outside the image.
        own = [
            (select(c.counts, product, 0.0),) for c, product in zip(corners, products, strict=True)
        ]
        (first,), (right,), (below,), (last,) = _SUM.over_lanes(own, team)
        along_x = (right - first) * point.y.weights[0] + (last - below) * point.y.weights[1]
        along_y = (below - first) * point.x.weights[0] + (last - right) * point.x.weights[1]
        address = advance(grid_gradient, number, Int32(2 * ITEMSIZE[self.spec.dtype]))
        gradient = along_x * point.x.slope, along_y * point.y.slope
        put(store_global, address, gradient, self.spec.dtype, exists & (lane == 0))

    def load(self, job: PointJob, corners: list[Corner], piece: Int32) -> list[list[Float32]]:
        return [self.channels.load(job.image, each.address, piece, each.counts) for each in corners]

    def blend(
        self,
        job: PointJob,
        corners: list[Corner],
        output: Int64,
        pieces: list[Int32],
        nothing: Fields,
    ) -> Fields:
        for piece, loaded in [(piece, self.load(job, corners, piece)) for piece in pieces]:
            for channel, four in enumerate(zip(*loaded, strict=True)):
                total = Float32(0)
                for corner, value in zip(corners, four, strict=True):
                    total = cute.math.fma(value, corner.weight, total)
                address = self.channels.address(job.values, output, piece, channel)
                put(store_global, address, [total], self.spec.dtype)
        return nothing

    def multiply(
        self,
        job: PointJob,
        corners: list[Corner],
        grad: Int64,
        pieces: list[Int32],
        products: list[Float32],
    ) -> list[Float32]:
        """Each corner's channels with those of the output's gradient."""
        grads = [self.channels.load(job.values, grad, piece) for piece in pieces]
        loaded = [self.load(job, corners, piece) for piece in pieces]
        for factors, piece in zip(grads, loaded, strict=True):
            for factor, four in zip(factors, zip(*piece, strict=True), strict=True):
                products = list(map(partial(cute.math.fma, factor), four, products))
        return products


def _corner(job: PointJob, point: Point, step_x: int, step_y: int) -> Corner:
    x, y = point.x.low + step_x, point.y.low + step_y
    counts = is_within(x, job.sizes.width) & is_within(y, job.sizes.height)
    if step_x or step_y:
        counts &= job.sizes.is_nearest == 0
    weight = point.x.weights[step_x] * point.y.weights[step_y]
    return Corner(job.image.pixel(point.sample, [x, y]), counts, weight)
