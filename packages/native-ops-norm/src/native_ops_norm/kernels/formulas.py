"""What each op computes, in float32.

`summarise` folds a chunk of a row into a few numbers, and `combine` folds the chunks' summaries
into one. `finalise` turns that into the constants with which `result` maps each element.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

from cutlass import Float32, Int32, cute

from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.order import maximum
from native_cutedsl.ptx import select
from native_ops_norm.kernels.fold import MAX, SUM, Items
from native_ops_norm.spec import Recipe

_LOWEST = -3.4028234663852886e38
_LOG2_E = math.log2(math.e)
# In this unit, the distances between a row's elements add up without overflow, however many.
_UNIT = 2.0**33


class Element(NamedTuple):
    x: Any
    """The input, or in a backward op the gradient."""
    saved: Any = None
    """In a backward op: a softmax's result, or a norm's input."""
    weight: Any = None
    bias: Any = None


@dataclass
class Formula:
    """An op's arithmetic, for one row."""

    exact: bool
    """The result is float32, which shows the error of an approximate instruction."""
    length: Float32
    eps: Any = None
    mean: Any = None
    """With `rstd`, what a norm's forward op saved."""
    rstd: Any = None

    empty: ClassVar[tuple[float, ...]] = (0.0,)
    """The summary of no elements."""
    padding: ClassVar[float] = 0.0
    """An input that leaves a softmax's summary as it is."""
    summarised: ClassVar[int] = 1
    """How many of an element's fields enter the summary."""

    def summarise(self, elements: Items, count: Float32) -> Fields:
        raise NotImplementedError

    def combine(self, summaries: Items) -> Fields:
        return summaries.fold(SUM, *map(itemgetter, range(len(self.empty))))

    def made_safe(self, summary: Fields, is_safe: Int32) -> Fields:
        """With `is_safe`, a softmax gives zeros for a row that is all -inf."""
        return summary

    def finalise(self, summary: Fields) -> Fields:
        return summary

    def result(self, element: Element, constants: Fields) -> Float32:
        raise NotImplementedError

    def statistics(self, constants: Fields) -> tuple[Any, Any]:
        """The mean and rstd to save, each if there is one."""
        return None, None

    def exp(self, value: Float32) -> Float32:
        return cute.math.exp(value) if self.exact else _exp2(value * _LOG2_E)

    def over(self, a: Float32, b: Float32) -> Float32:
        return a / b if self.exact else a * _roughly_one_over(b)

    def inverse_root(self, variance: Float32) -> Float32:
        padded = variance + self.eps
        return 1 / cute.math.sqrt(padded) if self.exact else cute.math.rsqrt(padded, approx=True)


class Softmax(Formula):
    """The summary (peak, total) stands for a sum of exponentials, exp(peak) * total.

    A chunk that is all -inf has a total of 0. A whole row of -inf gives NaN, since that is -inf
    minus its peak.
    """

    empty, padding = (-math.inf, 0.0), -math.inf

    def summarise(self, elements: Items, count: Float32) -> Fields:
        (peak,) = elements.fold(MAX, lambda e: e.x)
        shift = maximum(peak, Float32(_LOWEST))
        return peak, *elements.fold(SUM, lambda e: self.exp(e.x - shift))

    def combine(self, summaries: Items) -> Fields:
        (peak,) = summaries.fold(MAX, lambda s: s[0])
        shift = maximum(peak, Float32(_LOWEST))
        return peak, *summaries.fold(SUM, lambda s: s[1] * self.exp(s[0] - shift))

    def made_safe(self, summary: Fields, is_safe: Int32) -> Fields:
        peak, total = summary
        is_masked = (is_safe != 0) & (peak == -math.inf)
        return select(is_masked, 0.0, peak), select(is_masked, 1.0, total)

    def finalise(self, summary: Fields) -> Fields:
        peak, total = summary
        return peak, self.over(Float32(1 if self.exact else 2.0**-24), total)

    def result(self, element: Element, constants: Fields) -> Float32:
        peak, scale = constants
        if self.exact:
            return self.exp(element.x - peak) * scale
        # The instruction flushes subnormal results, which bfloat16 has. So scale up, and back.
        return _exp2(_fma(element.x - peak, _LOG2_E, 24)) * scale


class LogSoftmax(Softmax):
    def finalise(self, summary: Fields) -> Fields:
        return summary[0], cute.math.log(summary[1])

    def result(self, element: Element, constants: Fields) -> Float32:
        peak, logarithm = constants
        return (element.x - peak) - logarithm  # a large peak would swallow the logarithm


@dataclass
class ScaledSoftmax(Softmax):
    """Each row is multiplied by a weight of its own. It saves what `LogSoftmax` subtracts."""

    row_weight: Any = None

    def finalise(self, summary: Fields) -> Fields:
        peak, scale = super().finalise(summary)
        return peak, scale * self.row_weight, cute.math.log(summary[1])

    def result(self, element: Element, constants: Fields) -> Float32:
        return super().result(element, constants[:2])

    def statistics(self, constants: Fields) -> tuple[Any, Any]:
        return constants[0], constants[2]


class SoftmaxBackward(Formula):
    summarised = 2

    def summarise(self, elements: Items, count: Float32) -> Fields:
        return elements.fold(SUM, lambda e: e.x * e.saved)

    def result(self, element: Element, constants: Fields) -> Float32:
        return (element.x - constants[0]) * element.saved


class LogSoftmaxBackward(Formula):
    def summarise(self, elements: Items, count: Float32) -> Fields:
        return elements.fold(SUM, lambda e: e.x)

    def result(self, element: Element, constants: Fields) -> Float32:
        return _fma(self.exp(element.saved), -constants[0], element.x)


class Layer(Formula):
    """The summary is a centre near the mean, the sums of the distances from it and of their
    squares, and the count.

    The first sum corrects the centre's rounding, so a large mean costs no accuracy. The centre is
    itself measured from the first element, which makes it exact for a constant row.

    Where the squares overflow, rstd is 0, as aten's is. Nothing else may overflow before they do.
    """

    empty = 0.0, 0.0, 0.0, 0.0

    def summarise(self, elements: Items, count: Float32) -> Fields:
        pivot = elements.first().x
        (offset,) = elements.fold(SUM, lambda e: _units_from(pivot, e.x))
        centre = _fma(offset, _UNIT * _roughly_one_over(count), pivot)
        sums = elements.fold(SUM, lambda e: e.x - centre, lambda e: _square(e.x - centre))
        return _moments(centre, sums, count)

    def combine(self, summaries: Items) -> Fields:
        pivot = summaries.first()[0]
        (offset,) = summaries.fold(SUM, lambda s: s[3] * _units_from(pivot, s[0]))
        centre = _fma(offset, _UNIT * _roughly_one_over(self.length), pivot)

        def distances(s: Fields) -> Float32:
            return _fma(s[3], s[0] - centre, s[1])

        def squares(s: Fields) -> Float32:
            return _fma(s[0] - centre, s[1] + distances(s), s[2])

        return _moments(centre, summaries.fold(SUM, distances, squares), self.length)

    def finalise(self, summary: Fields) -> Fields:
        centre, distances, squares, _ = summary
        correction = distances * _roughly_one_over(self.length)
        variance = _fma(correction, -correction, self.over(squares, self.length))
        rstd = self.inverse_root(maximum(variance, Float32(0)))
        return centre, rstd, -correction * rstd, centre + correction

    def result(self, element: Element, constants: Fields) -> Float32:
        centre, rstd, offset, _ = constants
        return _fma(_fma(element.x - centre, rstd, offset), element.weight, element.bias)

    def statistics(self, constants: Fields) -> tuple[Any, Any]:
        return constants[3], constants[1]


class Rms(Formula):
    def summarise(self, elements: Items, count: Float32) -> Fields:
        return elements.fold(SUM, lambda e: _square(e.x))

    def finalise(self, summary: Fields) -> Fields:
        return (self.inverse_root(self.over(summary[0], self.length)),)

    def result(self, element: Element, constants: Fields) -> Float32:
        return element.x * constants[0] * element.weight

    def statistics(self, constants: Fields) -> tuple[Any, Any]:
        return None, constants[0]


class RmsBackward(Formula):
    """The weighted gradient, minus its projection on the normalised row."""

    summarised = 3

    def normalised(self, element: Element) -> Float32:
        return element.saved * self.rstd

    def for_parameters(self, element: Element) -> Fields:
        """What the element adds to the weight's gradient, and to any bias's."""
        return (element.x * self.normalised(element),)

    def along(self, element: Element) -> Float32:
        return element.x * element.weight * self.normalised(element)

    def summarise(self, elements: Items, count: Float32) -> Fields:
        return elements.fold(SUM, self.along)

    def finalise(self, summary: Fields) -> Fields:
        return tuple(-self.over(total, self.length) for total in summary)

    def result(self, element: Element, constants: Fields) -> Float32:
        return _fma(self.normalised(element), constants[0], element.x * element.weight) * self.rstd


class LayerBackward(RmsBackward):
    """As `RmsBackward`, and also minus the weighted gradient's mean."""

    empty = 0.0, 0.0

    def normalised(self, element: Element) -> Float32:
        return (element.saved - self.mean) * self.rstd

    def for_parameters(self, element: Element) -> Fields:
        return *super().for_parameters(element), element.x

    def summarise(self, elements: Items, count: Float32) -> Fields:
        return elements.fold(SUM, self.along, lambda e: e.x * e.weight)

    def result(self, element: Element, constants: Fields) -> Float32:
        centred = _fma(element.x, element.weight, constants[1])
        return _fma(self.normalised(element), constants[0], centred) * self.rstd


def formula_of(recipe: Recipe) -> Any:
    """A group norm is a layer norm whose weights change only from channel to channel."""
    return {
        "softmax": (Softmax, SoftmaxBackward),
        "log_softmax": (LogSoftmax, LogSoftmaxBackward),
        "scaled_softmax": (ScaledSoftmax,),
        "layer": (Layer, LayerBackward),
        "group": (Layer, LayerBackward),
        "rms": (Rms, RmsBackward),
    }[recipe.kind][recipe.backward]


def _units_from(pivot: Float32, value: Float32) -> Float32:
    return _fma(value, 1 / _UNIT, pivot * (-1 / _UNIT))


def _moments(centre: Float32, sums: Fields, count: Float32) -> Fields:
    """If the squares overflow, the distances may be infinite or NaN, so they are dropped."""
    distances, squares = sums
    return centre, select(squares < math.inf, distances, 0.0), squares, count


def _fma(a: Any, b: Any, c: Any) -> Float32:
    return cute.math.fma(Float32(a), Float32(b), Float32(c))


def _square(value: Float32) -> Float32:
    return value * value


def _exp2(value: Float32) -> Float32:
    return cute.math.exp2(value, approx=True, ftz=True)


def _roughly_one_over(value: Float32) -> Float32:
    return cute.math.rcp(value, approx=True, ftz=True)
