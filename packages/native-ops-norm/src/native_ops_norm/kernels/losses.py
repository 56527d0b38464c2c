"""Each item's loss, picked from its log-probabilities, and their sum or mean.

A block adds up a fixed run of items, and a second launch adds up the blocks. Both join in float64,
so a count of items is exact, and the order depends on nothing but their number.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Float64, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.bounds import checked
from native_cutedsl.primitives.elements import get, put, unpack
from native_cutedsl.primitives.joins import Fields, Slots, adding
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import (
    Where,
    advance,
    load_global,
    load_input,
    shared_base,
    store_global,
    wide,
)
from native_cutedsl.primitives.sizes import WIDE, Level
from native_cutedsl.ptx import select, smaller
from native_ops_norm.kernels.operands import word_of
from native_ops_norm.spec import (
    LOSS_ITEMS,
    LOSS_THREADS,
    MEAN,
    NO_REDUCTION,
    LossesSpec,
    LossSettings,
)

WIDE_FIELDS = *WIDE, "ignore_index"

_WARPS = LOSS_THREADS // warp.SIZE
_PARTIAL_BYTES = 16


class Targets(NamedTuple):
    start: Any
    weight: Any
    """The address of the classes' weights, or null."""
    settings: LossSettings

    def read(self, items: list[Int32]) -> list[tuple[Int32, Boolean]]:
        """Each item's class, and whether it counts. An ignored one has class 0."""
        targets = [get(load_input, advance(self.start, item, Int32(8)), Int64) for item in items]
        counts = [target != self.settings.ignore_index for target in targets]
        kept = [select(flag, target, 0) for flag, target in zip(counts, targets, strict=True)]
        classes = checked(kept, self.settings.classes, "a target is not one of the classes")
        return list(zip(classes, counts, strict=True))

    def weight_of(self, of_class: Int32, dtype: str) -> Float32:
        return element_at(self.weight, of_class, dtype, self.weight != 0, 1.0)


def element_at(
    start: Int64, index: Int32, dtype: str, where: Where = None, otherwise: float = 0.0
) -> Float32:
    address = advance(start, index, Int32(ITEMSIZE[dtype]))
    return unpack(load_input(address, ITEMSIZE[dtype], where, word_of(otherwise, dtype)), dtype, 1)[
        0
    ]


class LossJob(NamedTuple):
    log_p: Any
    class_bytes: Any
    pixels: Level
    """Its strides lead to the next sample, and to the next pixel."""
    targets: Targets
    sums: Any
    """With smoothing, the address of each item's weighted sum of log-probabilities."""
    target_share: Any
    class_share: Any
    """This and `target_share` are what smoothing leaves to the target, and gives to each class."""
    loss: Any
    total_weight: Any
    partials: Any
    blocks: Any


class Losses:
    def __init__(self, spec: LossesSpec) -> None:
        self.spec = spec
        self.joiner = adding(Float64, Float64)

    @cute.jit
    def __call__(
        self,
        log_p: Int64,
        target: Int64,
        weight: Int64,
        sums: Int64,
        loss: Int64,
        total_weight: Int64,
        partials: Int64,
        class_bytes: Int64,
        smoothing: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        settings, pixels = read_records(table, [LossSettings, Level], WIDE_FIELDS)
        blocks = (settings.items + (LOSS_ITEMS - 1)) // LOSS_ITEMS
        shares = Float32(1.0 - smoothing), Float32(smoothing / Float64(settings.classes))
        inputs = log_p, class_bytes, pixels, Targets(target, weight, settings), sums
        job = LossJob(*inputs, *shares, loss, total_weight, partials, blocks)
        self.launch(self.losses(job), blocks, stream)
        if (blocks > 1) & (settings.reduction != NO_REDUCTION):
            self.launch(self.add_blocks(job), Int32(1), stream)

    def launch(self, kernel: Any, blocks: Int32, stream: CUstream) -> None:
        smem = _WARPS * self.joiner.nbytes
        kernel.launch(grid=(blocks, 1, 1), block=(LOSS_THREADS, 1, 1), smem=smem, stream=stream)

    @cute.kernel
    def losses(self, job: LossJob) -> None:
        totals = self.join(self.own_items(job))
        if (job.blocks == 1) | (job.targets.settings.reduction == NO_REDUCTION):
            self.finish(job, totals)
        else:
            address = advance(job.partials, block.index(), Int32(_PARTIAL_BYTES))
            put(store_global, address, totals, "float64", block.thread() == 0)

    @cute.kernel
    def add_blocks(self, job: LossJob) -> None:
        self.finish(job, self.join(self.own_partials(job)))

    def own_items(self, job: LossJob) -> Fields:
        """Write their losses if there is no reduction. Returns the sums of losses and weights."""
        settings, dtype = job.targets.settings, self.spec.result
        first = block.index() * LOSS_ITEMS + block.thread()
        numbers = [first + step for step in range(0, LOSS_ITEMS, LOSS_THREADS)]
        items = [smaller(number, settings.items - 1) for number in numbers]
        found = [
            self.loss_of(job, item, of_class, counts & (number == item))
            for number, item, (of_class, counts) in zip(
                numbers, items, job.targets.read(items), strict=True
            )
        ]
        for number, (loss, _) in zip(numbers, found, strict=True):
            is_kept = (settings.reduction == NO_REDUCTION) & (number < settings.items)
            put(
                store_global,
                advance(job.loss, number, Int32(ITEMSIZE[dtype])),
                [loss],
                dtype,
                is_kept,
            )
        return self.joiner.typed(tuple(map(sum, zip(*found, strict=True))))

    def loss_of(self, job: LossJob, item: Int32, of_class: Int32, counts: Boolean) -> Fields:
        sample, pixel = split_by(job.pixels, item)
        start = job.log_p + wide(sample) * job.pixels.first + wide(pixel) * job.pixels.second
        log_p = element_at(
            start + wide(of_class) * job.class_bytes, Int32(0), self.spec.source, counts
        )
        weight = job.targets.weight_of(of_class, self.spec.result)
        spread = job.class_share * element_at(job.sums, item, "float32", job.sums != 0)
        loss = job.target_share * (-weight * log_p) - spread
        return select(counts, loss, 0.0), select(counts, weight, 0.0)

    def own_partials(self, job: LossJob) -> Fields:
        def accumulate(blocks: list[Int32], totals: Fields) -> Fields:
            addresses = (advance(job.partials, number, Int32(_PARTIAL_BYTES)) for number in blocks)
            for words in [load_global(address, _PARTIAL_BYTES) for address in addresses]:
                totals = self.joiner.add(totals, tuple(unpack(words, "float64", 2)))
            return totals

        walk = Walk(block.thread(), job.blocks, Int32(LOSS_THREADS), 8)
        return sweep(walk, accumulate, self.joiner.empty())

    def join(self, own: Fields) -> Fields:
        (of_warp,) = self.joiner.over_lanes([own], Int32(warp.SIZE))
        return self.joiner.over_block(of_warp, Int32(_WARPS), Slots(shared_base(), _WARPS))

    def finish(self, job: LossJob, totals: Fields) -> None:
        """As in aten, the total weight is 0 if there is no reduction."""
        loss, weight = map(Float32, totals)
        reduction, dtype = job.targets.settings.reduction, self.spec.result
        is_first, is_reduced = (block.index() | block.thread()) == 0, reduction != NO_REDUCTION
        result = select(reduction == MEAN, loss / weight, loss)
        put(store_global, job.loss, [result], dtype, is_first & is_reduced)
        put(store_global, job.total_weight, [select(is_reduced, weight, 0.0)], dtype, is_first)
