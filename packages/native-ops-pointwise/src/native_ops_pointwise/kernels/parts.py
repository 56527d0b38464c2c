"""A `cat` of many tensors with the same strides: a flat copy whose source changes along one dim.

Each part's address is moved back by its start, so one offset serves them all, and an element only
has to choose among the addresses.
"""

from __future__ import annotations

from cutlass import Float64, Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.ptx import select
from native_ops_pointwise.kernels.flat import Flat, FlatJob
from native_ops_pointwise.spec import MAX_PARTS, PartsSpec


class Parts(Flat):
    def __init__(self, spec: PartsSpec) -> None:
        super().__init__(spec)
        self.parts = MAX_PARTS

    @cute.jit
    def __call__(
        self,
        first: Int64,
        second: Int64,
        third: Int64,
        fourth: Int64,
        fifth: Int64,
        sixth: Int64,
        seventh: Int64,
        eighth: Int64,
        result: Int64,
        alpha: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        sources = first, second, third, fourth, fifth, sixth, seventh, eighth
        self.launch(self.moved_back(self.read_job(sources, result, alpha, table)), stream)

    def moved_back(self, job: FlatJob) -> FlatJob:
        pairs, itemsize = zip(job.sources, job.parts, strict=True), self.recipe.itemsizes[0]
        return job._replace(sources=tuple(at + Int64(p.shift) * itemsize for at, p in pairs))

    def source(self, job: FlatJob, k: int, offsets: list[Int32]) -> Int64:
        address = job.sources[0]
        for later, part in zip(job.sources[1:], job.parts[1:], strict=True):
            address = select(offsets[-2] >= part.start, later, address)
        return address
