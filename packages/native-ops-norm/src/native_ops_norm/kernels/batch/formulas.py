"""Batch norm's arithmetic, for one channel, wherever its elements lie.

A kernel reads what is `given` for the channel, and may `add` up its elements into a summary. From
those come four `constants`, and from the constants each element's `result`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from native_cutedsl.primitives import welford
from native_cutedsl.primitives.elements import get, put, unpack
from native_cutedsl.primitives.joins import Fields, Joiner, tree
from native_cutedsl.primitives.loops import Walk, split_by, sweep
from native_cutedsl.primitives.memory import load_global, store_global, wide
from native_cutedsl.primitives.order import maximum
from native_cutedsl.ptx import compute, select
from native_ops_norm.kernels.batch.job import BatchJob
from native_ops_norm.kernels.fold import SUM
from native_ops_norm.spec import SUMMARY_BYTES, BatchRecipe

_fma = cute.math.fma


class Term(NamedTuple):
    """An element of each input, and whether they are inside the tensor."""

    values: Sequence[Float32]
    is_inside: Any = None
    """None for always."""

    def or_zero(self, value: Float32) -> Float32:
        return value if self.is_inside is None else select(self.is_inside, value, 0.0)


class Channel:
    """What the two directions share: the channel's places in the small tensors and in scratch."""

    joiner: Joiner

    def __init__(self, recipe: BatchRecipe, job: BatchJob, sample: Int32, channel: Int32) -> None:
        self.recipe, self.job, self.sample, self.channel = recipe, job, sample, channel
        self.small, settings = job.small, job.settings
        self.group, _ = split_by(job.per_group, channel)
        self.statistic = sample * settings.groups + self.group
        self.trains, self.is_group_norm = settings.trains != 0, settings.is_group_norm != 0
        self.is_narrow = settings.narrow_parameters != 0

    def parameter(self, base: Int64, absent: float = 0.0) -> Float32:
        return select(base != 0, self._load(base, self.channel, self.is_narrow), absent)

    def saved(self, base: Int64, where: Boolean | bool = True) -> Float32:
        """A group norm saves its statistics in the input's dtype."""
        return self._load(select(where, base, 0), self.statistic, self.is_group_norm)

    def set_parameter(self, base: Int64, value: Float32, where: Boolean) -> None:
        self._store(base, self.channel, self.is_narrow, value, where)

    def save(self, base: Int64, value: Float32, where: Boolean) -> None:
        self._store(base, self.statistic, self.is_group_norm, value, where)

    def slot(self, index: Int32) -> Int64:
        return self.job.scratch + wide(index) * SUMMARY_BYTES

    def part_at(self, part: Int32) -> Int64:
        settings = self.job.settings
        return self.slot((self.sample * settings.channels + self.channel) * settings.parts + part)

    def summary_at(self) -> Int64:
        return self.slot(self.job.settings.summaries + self.statistic)

    def load_summary(self, address: Int64, where: Boolean) -> Fields:
        words = load_global(address, SUMMARY_BYTES, where)
        return tuple(unpack(words, "float32", len(self.joiner.types)))

    def store_summary(self, address: Int64, summary: Fields, where: Boolean) -> None:
        put(store_global, address, [*summary, *summary][:4], "float32", where)

    def _load(self, base: Int64, index: Int32, is_narrow: Boolean) -> Float32:
        """0 from a null `base`."""
        is_there = base != 0
        if self.recipe.itemsize == 4:
            return get(load_global, base + 4 * wide(index), Float32, is_there)
        single = get(load_global, base + 4 * wide(index), Float32, is_there & ~is_narrow)
        words = load_global(base + 2 * wide(index), 2, is_there & is_narrow)
        return select(is_narrow, unpack(words, self.recipe.dtype, 1)[0], single)

    def _store(
        self, base: Int64, index: Int32, is_narrow: Boolean, value: Float32, where: Boolean
    ) -> None:
        where &= base != 0
        if self.recipe.itemsize == 2:
            put(store_global, base + 2 * wide(index), [value], self.recipe.dtype, where & is_narrow)
            where &= ~is_narrow
        put(store_global, base + 4 * wide(index), [value], "float32", where)


class BatchForward(Channel):
    """The summary is Welford's, of half the distances from one of the group's elements.

    So a large mean costs no accuracy, a constant channel is exact, and no distance overflows. Where
    their squares do, rstd is 0, as aten's is.
    """

    joiner = Joiner([Float32] * 3, lambda: welford.empty(Float32), welford.combine)

    def centre(self) -> Float32:
        """The smaller of two elements, since distances from an outlier would round coarsely."""
        strides, first = self.job.strides[0], self.group * self.job.per_group.size
        offset = wide(self.sample) * strides.sample_bytes + wide(first) * strides.channel_bytes
        start, recipe = self.job.inputs[0] + offset, self.recipe
        places = start, start + self.job.settings.middle_bytes
        loads = [load_global(address, recipe.itemsize, self.trains) for address in places]
        a, b = (unpack(words, recipe.dtype, 1)[0] for words in loads)
        return select(compute("abs.f32", Float32, b) < compute("abs.f32", Float32, a), b, a)

    def given(self) -> Fields:
        small = self.small
        is_saved = ~self.trains & (small.running_var == 0)
        return (
            self.centre(),
            self.parameter(small.weight, 1.0),
            *map(self.parameter, (small.bias, small.running_mean, small.running_var)),
            *(self.saved(base, is_saved) for base in (small.mean, small.rstd)),
        )

    @staticmethod
    def add(
        sums: Fields, centre: Float32, terms: Sequence[Term], before: Float32, count: Float32
    ) -> Fields:
        """`count` of the terms are inside, and `before` came earlier. No square is subtracted."""
        mean, squares = sums
        share = cute.math.rcp(maximum(before + count, Float32(1)), approx=True, ftz=True)
        halves = [term.or_zero(_fma(term.values[0], Float32(0.5), centre * -0.5)) for term in terms]
        step = mean * -(count * share)
        for half in halves:
            step = _fma(half, share, step)
        mean += step
        more = before * step * step
        for term, half in zip(terms, halves, strict=True):
            distance = term.or_zero(half - mean)
            more = _fma(distance, distance, more)
        return mean, squares + more

    @staticmethod
    def summary(sums: Fields, count: Float32) -> Fields:
        return *sums, count

    def partial(self, summary: Fields) -> Fields:
        return summary

    def constants(self, given: Fields, summary: Fields, is_leader: Boolean) -> Fields:
        """The channel's one leader also writes the small tensors."""
        centre, weight, bias, running_mean, running_var, mean, rstd = given
        (half, squares, _), small, job = summary, self.small, self.job
        count, two, is_running = Float32(job.settings.count), Float32(2), small.running_var != 0
        variance = squares / (count * 0.25)

        mean = select(is_running, running_mean, mean)
        mean = select(self.trains, _fma(half, two, centre), mean)
        rstd = select(is_running, compute("rsqrt.approx.f32", Float32, running_var + job.eps), rstd)
        deviation = cute.math.sqrt(variance + job.eps)
        rstd = select(self.trains, 1 / deviation, rstd)
        for base, value in (small.mean, mean), (small.rstd, rstd):
            self.save(base, value, is_leader & (self.trains | is_running))

        unbiased = variance * (count / Float32(job.settings.count - 1))
        updates = (
            (small.running_mean, running_mean, mean),
            (small.running_var, running_var, unbiased),
        )
        for base, old, new in updates:
            moved = _fma(new, job.momentum, (1 - job.momentum) * old)
            self.set_parameter(base, moved, is_leader & self.trains)

        # In training the bias makes up for the mean's rounding. In eval each step is aten's own, so
        # the bits are too.
        scale = weight / deviation
        rounding = _fma(half, two, centre - mean) * scale
        bias = select(self.trains & (rounding - rounding == 0), bias - rounding, bias)
        return mean, select(self.trains, 1.0, weight), select(self.trains, scale, rstd), bias

    @staticmethod
    def result(job: BatchJob, values: Sequence[Float32], constants: Fields) -> Float32:
        mean, factor, scale, bias = constants
        return _fma((values[0] - mean) * factor, scale, bias)


class BatchBackward(Channel):
    """The summary is the sums of `grad * (x - mean)` and of `grad`.

    A group norm multiplies the first by rstd at once, since it goes on to add over the samples, and
    a group's summary has each channel's multiplied by its weight.
    """

    joiner = SUM.joiner(2)

    def centre(self) -> Float32:
        running = self.small.running_mean
        return select(running != 0, self.parameter(running), self.saved(self.small.mean))

    def given(self) -> Fields:
        small, is_given = self.small, self.small.counts != 0
        padded = self.parameter(small.running_var) + self.job.eps
        rstd = select(small.running_var != 0, 1 / cute.math.sqrt(padded), self.saved(small.rstd))
        sums = (self.saved(base, is_given) for base in (small.product_sum, small.grad_sum))

        def add_count(ranks: list[Int32], so_far: Int64) -> Int64:
            return so_far + wide(get(load_global, small.counts + 4 * wide(ranks[0]), Int32))

        everywhere = sweep(Walk(Int32(0), self.job.settings.ranks, Int32(1)), add_count, Int64(0))
        count = select(is_given, Float32(everywhere), Float32(self.job.settings.count))
        return self.centre(), self.parameter(small.weight, 1.0), rstd, *sums, count

    @staticmethod
    def add(
        sums: Fields, centre: Float32, terms: Sequence[Term], before: Float32, count: Float32
    ) -> Fields:
        grads, products = [term.or_zero(term.values[1]) for term in terms], Float32(0)
        for term, grad in zip(terms, grads, strict=True):
            products = _fma(grad, term.or_zero(term.values[0] - centre), products)
        return sums[0] + products, sums[1] + tree(operator.add, grads)

    @staticmethod
    def summary(sums: Fields, count: Float32) -> Fields:
        return sums

    def partial(self, summary: Fields) -> Fields:
        rstd = self.saved(self.small.rstd, self.is_group_norm)
        return summary[0] * select(self.is_group_norm, rstd, 1.0), summary[1]

    def constants(self, given: Fields, summary: Fields, is_leader: Boolean) -> Fields:
        mean, weight, rstd, *sums, count = given
        small, is_given = self.small, self.small.counts != 0
        products, grads = (select(is_given, a, b) for a, b in zip(sums, summary, strict=True))
        projection = products * select(self.is_group_norm, 1.0, rstd)
        self.set_parameter(small.weight_grad, projection, is_leader)
        self.set_parameter(small.bias_grad, grads, is_leader)
        self.save(small.product_sum, products, is_leader & ~is_given)
        self.save(small.grad_sum, grads, is_leader & ~is_given)

        scale = weight * rstd
        outer = select(self.is_group_norm, rstd, scale)
        return mean, scale, -(projection / count * rstd * outer), -(grads / count * outer)

    @staticmethod
    def result(job: BatchJob, values: Sequence[Float32], constants: Fields) -> Float32:
        (x, grad), (mean, scale, slope, offset) = values, constants
        through_statistics = select(job.settings.trains != 0, _fma(x - mean, slope, offset), -0.0)
        return _fma(grad, scale, through_statistics)


def formula_for(recipe: BatchRecipe) -> type[BatchForward] | type[BatchBackward]:
    return BatchBackward if recipe.backward else BatchForward
