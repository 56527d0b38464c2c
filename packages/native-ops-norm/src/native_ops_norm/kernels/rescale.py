"""Multiply the rows that count in a mean loss by a number that lies on the GPU, in place.

An ignored row is never touched, so it keeps its zeros even if the factor is not finite. Nor is any
row touched if the factor is 1. The grid is a few waves at most, so that such a launch ends quickly.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import convert, put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import load_global, store_global, wide
from native_cutedsl.primitives.row import RowWalk
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level
from native_ops_norm.kernels.losses import WIDE_FIELDS, Targets, element_at
from native_ops_norm.spec import LOSS_THREADS, RESCALE_VECTORS, LossSettings, RescaleSpec

_WARPS = LOSS_THREADS // warp.SIZE


class RescaleJob(NamedTuple):
    gradient: Any
    targets: Targets
    parts: Level
    """Of one row. A warp takes a part at a time."""
    blocks: Any


class Rescale:
    def __init__(self, spec: RescaleSpec) -> None:
        self.spec, self.itemsize = spec, ITEMSIZE[spec.source]

    @cute.jit
    def __call__(
        self,
        gradient: Int64,
        factor: Int64,
        target: Int64,
        blocks: Int32,
        table: Int64,
        stream: CUstream,
    ) -> None:
        settings, parts = read_records(table, [LossSettings, Level], WIDE_FIELDS)
        job = RescaleJob(gradient, Targets(target, Int64(0), settings), parts, blocks)
        self.rescale(job, factor).launch(
            grid=(blocks, 1, 1), block=(LOSS_THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def rescale(self, job: RescaleJob, address: Int64) -> None:
        factor = convert(element_at(address, Int32(0), self.spec.loss), self.spec.source)
        if factor != 1.0:
            self.scale_rows(job, factor)

    def scale_rows(self, job: RescaleJob, factor: Float32) -> None:
        def visit(numbers: list[Int32], nothing: Fields) -> Fields:
            self.scale_part(job, factor, *split_by(job.parts, numbers[0]))
            return nothing

        first = block.index() * _WARPS + block.warp_index()
        total = job.targets.settings.items * job.parts.size
        sweep(Walk(first, total, job.blocks * _WARPS), visit, ())

    def scale_part(self, job: RescaleJob, factor: Float32, item: Int32, part: Int32) -> None:
        """A row's first part includes its ragged ends."""
        classes, dtype = job.targets.settings.classes, self.spec.source
        ((_, counts),) = job.targets.read([item])
        row = RowWalk.at(job.gradient + wide(item) * wide(classes) * self.itemsize, classes, dtype)
        first, ragged = part * (RESCALE_VECTORS * warp.SIZE), row.ragged_index(warp.lane())
        vectors = [first + k * warp.SIZE + warp.lane() for k in range(RESCALE_VECTORS)]
        has_ragged = counts & (part == 0) & (ragged < classes)
        places: list[tuple[Int64, int, Boolean]] = [
            *((row.vector_address(v), VECTOR_BYTES, counts & (v < row.vectors)) for v in vectors),
            (row.start + wide(ragged) * self.itemsize, self.itemsize, has_ragged),
        ]
        loaded = [load_global(*place) for place in places]
        for (address, nbytes, exists), words in zip(places, loaded, strict=True):
            values = unpack(words, dtype, nbytes // self.itemsize)
            put(store_global, address, [value * factor for value in values], dtype, exists)
