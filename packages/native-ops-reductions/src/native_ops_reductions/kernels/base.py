"""What every kernel does: sweep its elements, join with other threads, write the results.

An output's loads go round-robin to the `splits * lanes` threads that share it. A thread
holds a list of accumulators, one for each output that it works on. Which accumulators meet, and in
what order, depends only on the plan, so results are repeatable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float64, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import NAMES, NUMBERS, convert, get, put, unpack
from native_cutedsl.primitives.joins import Fields, Joiner, Slots, tree
from native_cutedsl.primitives.memory import (
    Words,
    load_global,
    load_input,
    shared_base,
    store_global,
    wide,
)
from native_cutedsl.ptx import forbid_fusing, select
from native_ops_reductions import traits
from native_ops_reductions.kernels.job import Job, locate, locate_output, read_table
from native_ops_reductions.spec import COMBINE_THREADS, COMBINE_UNROLL, ReductionSpec
from native_ops_reductions.traits import flagged
from native_ops_reductions.traits.compensated import compensated
from native_ops_reductions.traits.protocol import Index


class Reduction:
    def __init__(self, spec: ReductionSpec) -> None:
        self.spec = spec
        self.index_type = NUMBERS[spec.recipe.idx or "int32"]
        self.bind(None)

    def bind(self, job: Job | None) -> None:
        """Make the trait. Each kernel starts with this, since `job` is its own argument."""
        given = (0.0, False) if job is None else (job.parameter, job.grid.flag != 0)
        self.trait = self.make_trait(*given)
        self.joiner = Joiner(self.trait.fdtypes, self.trait.init, self.trait.combine)

    def make_trait(self, parameter: Any, flag: Any) -> traits.Trait:
        recipe: Any = self.spec.recipe
        if not isinstance(recipe.trait, str):
            return recipe.trait.trait
        arguments = dict(recipe.options, acc=NUMBERS[recipe.acc])
        if recipe.parameter:
            arguments[recipe.parameter] = parameter
        if recipe.idx:
            arguments["idx"] = self.index_type
        trait = getattr(traits if recipe.trait in traits.__all__ else flagged, recipe.trait)
        trait = trait(**arguments)
        if isinstance(trait, flagged.Flagged):
            trait.flag = flag
        return compensated(trait, self.spec.itemsize) if recipe.compensated else trait

    @cute.jit
    def __call__(
        self,
        source: Int64,
        first: Int64,
        second: Int64,
        scratch: Int64,
        parameter: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        grid, kept, reduced = read_table(table, self.spec.levels)
        job = Job(source, (first, second), scratch, parameter, grid, kept, reduced)
        self.launch(job, stream)
        if self.is_split(job):
            per_block = COMBINE_THREADS >> grid.combine_bits
            self.combine_splits(job).launch(
                grid=((grid.outputs + per_block - 1) // per_block, 1, 1),
                block=(COMBINE_THREADS, 1, 1),
                min_blocks_per_mp=1,  # or the compiler delays loads, to save registers
                smem=COMBINE_THREADS * self.joiner.nbytes,
                use_pdl=self.spec.overlap,
                stream=stream,
            )

    def launch(self, job: Job, stream: CUstream) -> None:
        raise NotImplementedError

    # Sweeping.

    @cute.jit
    def sweep(
        self, job: Job, accs: list[Fields], base: Any, lane: Any, length: Any, origin: Any = 0
    ) -> list[Fields]:
        """Accumulate this thread's part of the `length` loads from `base`, indexed from
        `origin`."""
        lanes, unroll = Int32(1) << job.grid.lane_bits, self.spec.unroll
        at, step = lane, lanes * unroll
        if cutlass.const_expr(self.spec.finish != "block"):
            at, step = at + step * self.split(), step * job.grid.splits

        # All of an output's lanes leave this loop together, so a warp waits once for the rest.
        while at - lane + lanes * unroll <= length:
            loads = [self.load(job, base, at + u * lanes) for u in range(unroll)]
            accs = self.accumulate(accs, loads, at, lanes, origin)
            at += step
        if at < length:
            load_indices = [at + u * lanes for u in range(unroll)]
            loads = [
                self.load(job, base, load_index, load_index < length) for load_index in load_indices
            ]
            for u in cutlass.range_constexpr(unroll):
                if load_indices[u] < length:
                    accs = self.accumulate(accs, loads[u : u + 1], load_indices[u], lanes, origin)
        return accs

    def split(self) -> Int32:
        return Int32(cute.arch.block_idx()[1])

    def load(self, job: Job, base: Any, load_index: Any, where: Any = None) -> Words:
        offset, _ = locate(job.reduced, load_index)
        return load_input(base + offset, self.spec.width * self.spec.itemsize, where)

    def accumulate(
        self, accs: list[Fields], loads: list[Words], at: Any, lanes: Any, origin: Any
    ) -> list[Fields]:
        """Add the loads numbered `at`, `at + lanes`... which all lie along one output's row."""
        width = self.spec.width

        def index(position: Any) -> Any:
            load_index = at + (position >> width.bit_length() - 1) * lanes
            return self.index_type(load_index) * width + (position & width - 1) + origin

        return [self.joiner.add(accs[0], self.tile_of(loads, index))]

    def values(self, words: Words, count: int) -> list[Any]:
        recipe = self.spec.recipe
        values = unpack(words, recipe.source, count)
        return [convert(value, recipe.cast) for value in values] if recipe.cast else values

    def tile_of(self, loads: list[Words], index: Index) -> Fields:
        spec = self.spec
        if spec.itemsize == 1 and spec.width >= 4 and self.trait.tile_of_bytes:
            return self.trait.tile_of_bytes([word for words in loads for word in words])
        return self.trait.tile(
            [v for words in loads for v in self.values(words, spec.width)], index
        )

    # Writing.

    def project(self, job: Job, acc: Fields) -> Sequence[Any]:
        results = self.trait.project(acc, job.grid.count)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != len(self.spec.recipe.results):
            raise ValueError(f"project gives {len(results)} results; give a dtype for each")
        return results

    def write(self, job: Job, acc: Fields, out_offset: Any, where: Any = None) -> None:
        results = zip(job.results, self.project(job, acc), self.spec.recipe.results, strict=False)
        for base, value, dtype in results:
            wanted = self.is_wanted(base) & (True if where is None else where)
            put(store_global, base + wide(out_offset) * ITEMSIZE[dtype], [value], dtype, wanted)

    def is_wanted(self, base: Any) -> Any:
        """A shared kernel may have two results where the op has one. The other's address is 0."""
        return len(self.spec.recipe.results) == 1 or base != 0

    @cute.jit
    def write_neighbours(self, job: Job, accs: list[Fields], output: Any, out_offset: Any) -> None:
        """Write the results of consecutive outputs, or their partial results if rows are split."""
        if self.is_split(job):
            self.write_partials(job, accs, output)
        else:
            self.write_side_by_side(job, accs, out_offset)

    def is_split(self, job: Job) -> Any:
        return self.spec.finish == "split" and job.grid.splits > 1

    @cute.jit
    def write_side_by_side(self, job: Job, accs: list[Fields], out_offset: Any) -> None:
        if cutlass.const_expr(len(accs) == 1):
            self.write(job, accs[0], out_offset)
        else:
            results = list(zip(*[self.project(job, acc) for acc in accs], strict=True))
            for r in cutlass.range_constexpr(len(results)):
                if self.is_wanted(job.results[r]):
                    self.write_run(job, r, results[r], out_offset)

    @cute.jit
    def write_run(self, job: Job, r: cutlass.Constexpr[int], values: Any, out_offset: Any) -> None:
        dtype = self.spec.recipe.results[r]
        address = job.results[r] + wide(out_offset) * ITEMSIZE[dtype]
        aligned = (address & min(len(values) * ITEMSIZE[dtype], 16) - 1) == 0
        if aligned & (job.kept[0].out_stride == 1):
            put(store_global, address, values, dtype)
        else:
            for k in cutlass.range_constexpr(len(values)):
                apart = wide(k * job.kept[0].out_stride) * ITEMSIZE[dtype]
                put(store_global, address + apart, values[k : k + 1], dtype)

    def write_partials(self, job: Job, accs: list[Fields], output: Any) -> None:
        """Leave the accumulators of consecutive outputs for `combine_splits`."""
        addresses = self.partial_addresses(job, self.split(), output)
        for fields, address in zip(zip(*accs, strict=True), addresses, strict=True):
            put(store_global, address, fields, NAMES[type(fields[0])])

    def partial(self, job: Job, split: Any, output: Any) -> Fields:
        there = split < job.grid.splits
        fields = zip(self.partial_addresses(job, split, output), self.joiner.empty(), strict=True)
        return tuple(select(there, get(load_global, a, type(e), there), e) for a, e in fields)

    def partial_addresses(self, job: Job, split: Any, output: Any) -> list[Any]:
        """Scratch is laid out as [field][split][output]."""
        slot = wide(split) * wide(job.grid.outputs) + wide(output)
        sizes = self.joiner.sizes
        return [job.scratch + f * job.grid.plane + slot * size for f, size in enumerate(sizes)]

    @cute.kernel
    def combine_splits(self, job: Job) -> None:
        """The second launch: join the partial accumulators of each output."""
        self.bind(job)
        across = COMBINE_THREADS >> job.grid.combine_bits
        output = block.index() * across + (block.thread() & across - 1)
        split = block.thread() >> (COMBINE_THREADS.bit_length() - 1 - job.grid.combine_bits)
        active = output < job.grid.outputs
        _, out_offset = locate_output(job, output)
        block.follow_previous_launch(self.spec.overlap)
        acc = self.join_splits(job, output, split, active)
        if active & (block.thread() < across):
            self.write(job, acc, out_offset)
        if cutlass.const_expr(self.spec.tile > 0):
            forbid_fusing()

    @cute.jit
    def join_splits(self, job: Job, output: Any, split: Any, active: Any) -> Fields:
        across, lanes = COMBINE_THREADS >> job.grid.combine_bits, Int32(1) << job.grid.combine_bits
        acc = self.joiner.empty()
        while active & (split < job.grid.splits):
            partials = [self.partial(job, split + u * lanes, output) for u in range(COMBINE_UNROLL)]
            acc = self.joiner.add(acc, tree(self.joiner.add, partials))
            split += lanes * COMBINE_UNROLL
        slots = Slots(shared_base(), COMBINE_THREADS)
        return self.joiner.over_slices([acc], across, COMBINE_THREADS, slots)[0]
