"""The gradient of cross-entropy for its logits, in one read and one write.

Stock PyTorch writes the gradient of the log-probabilities, which is 0 but at the target, and sums
each row of it. Here an item's few numbers stand for that row. They are rounded as stock's are, so
without smoothing the result has the bits of `_log_softmax_backward_data`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Float64, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import convert, put, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import Walk, split_by, sweep, when
from native_cutedsl.primitives.memory import advance, load_input, store_global, wide
from native_cutedsl.primitives.row import RowWalk
from native_cutedsl.primitives.sizes import VECTOR_BYTES, Level
from native_cutedsl.ptx import compute, reinterpret, select, smaller
from native_ops_norm.kernels.formulas import Element, LogSoftmaxBackward
from native_ops_norm.kernels.losses import WIDE_FIELDS, Targets, element_at
from native_ops_norm.spec import (
    LOSS_CLASSES,
    LOSS_THREADS,
    LOSS_VECTORS,
    MEAN,
    NO_REDUCTION,
    LogitGradientSpec,
    LossSettings,
)


class LogitJob(NamedTuple):
    log_p: Any
    result: Any
    targets: Targets
    grad: Any
    weight_sum: Any
    """Its address, which is null unless there are both weights and smoothing."""
    total_weight: Any
    target_share: Any
    class_share: Any
    """As in `LossJob`."""
    teams: Any
    pixels: Level
    inner: Level
    """Divides a team's number: by the parts of a row, or else by the groups of pixels."""


class Item(NamedTuple):
    """Its log-probabilities' gradient is `spread` times each class's weight, plus `at_target`."""

    of_class: Int32
    at_target: Float32
    spread: Float32
    total: Float32


class LogitGradient:
    def __init__(self, spec: LogitGradientSpec) -> None:
        self.spec, self.itemsize = spec, ITEMSIZE[spec.source]
        self.formula = LogSoftmaxBackward(spec.source == "float32", None)
        self.team = 1 if spec.width else warp.SIZE

    @cute.jit
    def __call__(
        self,
        log_p: Int64,
        target: Int64,
        weight: Int64,
        grad: Int64,
        weight_sum: Int64,
        total_weight: Int64,
        result: Int64,
        teams: Int32,
        smoothing: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        settings, pixels, inner = read_records(table, [LossSettings, Level, Level], WIDE_FIELDS)
        shares = Float32(1.0 - smoothing), Float32(smoothing / Float64(settings.classes))
        tensors = log_p, result, Targets(target, weight, settings), grad, weight_sum, total_weight
        self.logits(LogitJob(*tensors, *shares, teams, pixels, inner)).launch(
            grid=(cute.ceil_div(teams, LOSS_THREADS // self.team), 1, 1),
            block=(LOSS_THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def logits(self, job: LogitJob) -> None:
        team = block.index() * (LOSS_THREADS // self.team) + block.thread() // self.team
        if team < job.teams:
            self.write(job, team)

    def write(self, job: LogitJob, team: Int32) -> None:
        (self.write_columns if self.spec.width else self.write_row)(job, *split_by(job.inner, team))

    def write_row(self, job: LogitJob, number: Int32, part: Int32) -> None:
        """The result has the alignment of the log-probabilities. A row's first warp also takes its
        ragged ends."""
        classes, dtype = job.targets.settings.classes, self.spec.source
        row = RowWalk.at(job.log_p + wide(number) * wide(classes) * self.itemsize, classes, dtype)
        first = part * (LOSS_VECTORS * warp.SIZE) + warp.lane()
        vectors = [first + k * warp.SIZE for k in range(LOSS_VECTORS)]
        loaded = [load_input(row.vector_address(v), VECTOR_BYTES, v < row.vectors) for v in vectors]
        (item,) = self.items(job, [number])

        def write(first: Int32, log_ps: Sequence[Float32], exist: Boolean) -> None:
            own = [first + k for k in range(len(log_ps))]
            results = map(partial(self.result, item), own, self.weights(job, own), log_ps)
            address = row.start + (job.result - job.log_p) + wide(first) * self.itemsize
            put(store_global, address, list(results), dtype, exist)

        def write_ends(nothing: Fields) -> Fields:
            index = row.ragged_index(warp.lane())
            write(index, [row.value(row.load_element(index, index < classes))], index < classes)
            return nothing

        for vector, words in zip(vectors, loaded, strict=True):
            write(row.first_index(vector), row.values(words), vector < row.vectors)
        when(part == 0, write_ends, ())

    def write_columns(self, job: LogitJob, part: Int32, group: Int32) -> None:
        width, classes, dtype = self.spec.width, job.targets.settings.classes, self.spec.source
        items = self.items(job, [group * width + k for k in range(width)])
        sample, pixel = split_by(job.pixels, group * width)
        first = (wide(sample) * wide(classes) * wide(job.pixels.size) + wide(pixel)) * self.itemsize

        def write(own: list[Int32], nothing: Fields) -> Fields:
            offsets = [advance(first, at, job.pixels.size * self.itemsize) for at in own]
            loaded = [load_input(job.log_p + offset, width * self.itemsize) for offset in offsets]
            for at, weight, offset, words in zip(
                own, self.weights(job, own), offsets, loaded, strict=True
            ):
                pairs = zip(items, unpack(words, dtype, width), strict=True)
                results = [self.result(item, at, weight, log_p) for item, log_p in pairs]
                put(store_global, job.result + offset, results, dtype)
            return nothing

        start = part * LOSS_CLASSES
        sweep(Walk(start, smaller(start + LOSS_CLASSES, classes), Int32(1), 4), write, ())

    def items(self, job: LogitJob, numbers: list[Int32]) -> list[Item]:
        settings, dtype = job.targets.settings, self.spec.loss
        smooths = job.class_share != 0.0
        divisor = element_at(job.total_weight, Int32(0), dtype, settings.reduction == MEAN, 1.0)
        weight_sum = element_at(job.weight_sum, Int32(0), "float32", job.weight_sum != 0)
        weight_sum = select(job.weight_sum != 0, weight_sum, Float32(settings.classes))
        places = (select(settings.reduction == NO_REDUCTION, number, 0) for number in numbers)
        grads = [element_at(job.grad, place, dtype) for place in places]
        nothing = reinterpret(Int32(-(2**31)), Float32)  # -0, which leaves any sum as it is
        items = []
        for grad, (of_class, counts) in zip(grads, job.targets.read(numbers), strict=True):
            scale, weight = -convert(grad / divisor, dtype), job.targets.weight_of(of_class, dtype)
            weighted = select(counts, compute("mul.rn.f32", Float32, scale, weight), 0.0)
            at_target = select(
                smooths, job.target_share * weighted, convert(weighted, self.spec.source)
            )
            spread = select(smooths & counts, job.class_share * scale, nothing)
            total = cute.math.fma(
                spread, weight_sum, compute("add.rn.f32", Float32, at_target, Float32(0))
            )
            items.append(Item(of_class, at_target, spread, total))
        return items

    def weights(self, job: LogitJob, classes: list[Int32]) -> list[Float32]:
        """Only smoothing needs those of the classes that are not the target."""

        def load(ones: list[Float32]) -> list[Float32]:
            last = job.targets.settings.classes - 1
            return [job.targets.weight_of(smaller(at, last), self.spec.loss) for at in classes]

        return when(job.weight_sum != 0, load, [Float32(1)] * len(classes))

    def result(self, item: Item, of_class: Int32, weight: Float32, log_p: Float32) -> Float32:
        own = select(of_class == item.of_class, item.at_target, 0.0)
        element = Element(cute.math.fma(item.spread, weight, own), log_p)
        return self.formula.result(element, (item.total,))
