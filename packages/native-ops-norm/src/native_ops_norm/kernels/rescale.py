"""Multiply the rows that count in a mean loss by a number that lies on the GPU, in place.

Ignored rows hold zeros, which a finite factor leaves as they are. So the gradient is then one run
of memory, whose stores fill whole sectors. Any other factor is rare, and goes row by row.
Nothing is touched if the factor is 1, and the grid is a few waves at most, so that ends quickly.
"""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import convert, put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, sweep
from native_cutedsl.primitives.memory import advance, load_global, store_global, wide
from native_cutedsl.primitives.row import RowWalk
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.ptx import select
from native_ops_norm.kernels.losses import WIDE_FIELDS, Targets, element_at
from native_ops_norm.spec import LOSS_THREADS, RESCALE_TILE, LossSettings, RescaleSpec


class RescaleJob(NamedTuple):
    gradient: Any
    targets: Targets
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
        (settings,) = read_records(table, [LossSettings], WIDE_FIELDS)
        job = RescaleJob(gradient, Targets(target, Int64(0), settings), blocks)
        self.rescale(job, factor).launch(
            grid=(blocks, 1, 1), block=(LOSS_THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def rescale(self, job: RescaleJob, address: Int64) -> None:
        factor = convert(element_at(address, Int32(0), self.spec.loss), self.spec.source)
        if factor != 1.0:
            if (factor > -inf) & (factor < inf):
                self.scale_everything(job, factor)
            else:
                self.scale_counted_rows(job, factor)

    def scale_everything(self, job: RescaleJob, factor: Float32) -> None:
        settings = job.targets.settings
        count = wide(settings.items) * wide(settings.classes)
        run = RowWalk.at(job.gradient, count, self.spec.source)

        def scale_tile(firsts: list[Int32], nothing: Fields) -> Fields:
            own = [firsts[0] + k + block.thread() for k in range(0, RESCALE_TILE, LOSS_THREADS)]
            places = [(run.vector_address(vector), vector < run.vectors) for vector in own]
            self.multiply(places, VECTOR_BYTES, factor)
            return nothing

        first, step = block.index() * RESCALE_TILE, job.blocks * RESCALE_TILE
        sweep(Walk(first, run.vectors, step), scale_tile, ())
        ragged = run.ragged_index(block.thread())
        is_mine = (block.index() == 0) & (ragged < count)
        self.multiply([(job.gradient + ragged * self.itemsize, is_mine)], self.itemsize, factor)

    def scale_counted_rows(self, job: RescaleJob, factor: Float32) -> None:
        settings, step = job.targets.settings, Int32(self.itemsize)

        def scale_row(items: list[Int32], nothing: Fields) -> Fields:
            ((_, counts),) = job.targets.read(items)
            start = job.gradient + wide(items[0]) * wide(settings.classes) * self.itemsize

            def scale_elements(classes: list[Int32], nothing: Fields) -> Fields:
                places = [(advance(start, of_class, step), counts) for of_class in classes]
                self.multiply(places, self.itemsize, factor)
                return nothing

            stop = select(counts, settings.classes, 0)
            return sweep(Walk(block.thread(), stop, Int32(LOSS_THREADS), 4), scale_elements, ())

        sweep(Walk(block.index(), settings.items, job.blocks), scale_row, ())

    def multiply(self, places: list[tuple[Int64, Boolean]], nbytes: int, factor: Float32) -> None:
        """Each place is an address, and whether it exists. Adding 0 keeps a zero from being -0."""
        loaded = [load_global(address, nbytes, exists) for address, exists in places]
        for (address, exists), words in zip(places, loaded, strict=True):
            values = unpack(words, self.spec.source, nbytes // self.itemsize)
            products = [cute.math.fma(value, factor, Float32(0)) for value in values]
            put(store_global, address, products, self.spec.source, exists)
