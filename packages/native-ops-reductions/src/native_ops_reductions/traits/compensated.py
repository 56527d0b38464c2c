"""Float32 results that are nearly as good as float64's rounded, from float32 arithmetic alone.

Each trait here stands in for a plain one, whose terms and final step it borrows.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute

from native_cutedsl.primitives import pairs
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.ptx import compute, reinterpret, select
from native_ops_reductions.traits.flagged import SumOrMean
from native_ops_reductions.traits.moments import WelfordOps
from native_ops_reductions.traits.protocol import Index, Trait
from native_ops_reductions.traits.sums import NormOps, ProdOps

_LARGEST = float.fromhex("0x1.fffffep127")
# Terms under this cannot overflow, however many. Larger ones are counted in units of it.
_UNIT = 2.0**64


def compensated(plain: Trait, itemsize: int) -> Trait:
    """`itemsize` is that of the elements."""
    if isinstance(plain, WelfordOps):
        return CompensatedMoments(plain)
    if isinstance(plain, ProdOps):
        return CompensatedProduct()
    # A few narrow elements add up nearly exactly, and a norm's terms cannot cancel.
    return CompensatedSum(plain, exact_tiles=itemsize >= 4 and not isinstance(plain, NormOps))


class CompensatedSum(Trait):
    """The accumulator is a pair and its unit, so that a sum which overflows still has a mean."""

    nfields = 3

    def __init__(self, plain: Trait, exact_tiles: bool) -> None:
        super().__init__()
        self.plain, self.exact_tiles = plain, exact_tiles

    def init(self) -> Fields:
        return Float32(0), Float32(0), Float32(1)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return self.tile([val], lambda _: idx)

    def combine(self, a: Fields, b: Fields) -> Fields:
        unit = compute("max.f32", Float32, a[2], b[2])
        return *pairs.add(_in_units(unit, a), _in_units(unit, b)), unit

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        terms = [self.plain.leaf(val, index(k))[0] for k, val in enumerate(vals)]
        sizes = [cute.math.abs(term) for term in terms]
        large = tree(lambda a, b: compute("max.f32", Float32, a, b), sizes) > _UNIT
        factor = select(large, Float32(1 / _UNIT), 1.0)
        terms = [term * factor for term in terms]
        total = pairs.total(terms) if self.exact_tiles else (tree(operator.add, terms), Float32(0))
        return *total, select(large, Float32(_UNIT), 1.0)

    def project(self, acc: Fields, n: Any) -> Any:
        """Where the sum overflows, its unit is divided or rooted apart from it."""
        total, unit, project = pairs.rounded(acc[:2]), acc[2], self.plain.project
        fits = pairs.is_finite(total * unit)
        result = project((select(fits, total * unit, total),), n)
        result *= select(fits, Float32(1), project((unit,), 1))
        if isinstance(self.plain, SumOrMean):  # a mean of the largest numbers may round past them
            limit = select(total < 0, Float32(-_LARGEST), _LARGEST)
            past = self.plain.flag & pairs.is_finite(total) & ~pairs.is_finite(result)
            return select(past, limit, result)
        return result


def _in_units(unit: Any, acc: Fields) -> pairs.Pair:
    factor = select(acc[2] < unit, Float32(1 / _UNIT), 1.0)
    return acc[0] * factor, acc[1] * factor


class CompensatedProduct(Trait):
    """The accumulator is a pair near 1 and a power of two, so no order of factors overflows."""

    @property
    def fdtypes(self) -> tuple[Any, ...]:
        return Float32, Float32, Int32

    def init(self) -> Fields:
        return Float32(1), Float32(0), Int32(0)

    def leaf(self, val: Any, idx: Any) -> Fields:
        return _normalised((Float32(val), Float32(0)), Int32(0))

    def combine(self, a: Fields, b: Fields) -> Fields:
        return _normalised(pairs.multiply(a[:2], b[:2]), _clamped(a[2] + b[2], 1 << 29))

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        """Four factors stay in range, even subnormal ones, so only their product is normalised."""
        leaves, groups = [self.leaf(val, None) for val in vals], []
        for group in (leaves[at : at + 4] for at in range(0, len(leaves), 4)):
            product = tree(pairs.multiply, [leaf[:2] for leaf in group])
            groups.append(_normalised(product, tree(operator.add, [leaf[2] for leaf in group])))
        return tree(self.combine, groups)

    def project(self, acc: Fields, n: Any) -> Any:
        result, left = pairs.rounded(acc[:2]), acc[2]
        for _ in range(3):  # steps enough to cross the whole range
            step = _clamped(left, 126)
            result, left = result * _power_of_two(step), left - step
        return result


def _normalised(pair: pairs.Pair, exponent: Any) -> Fields:
    """Zeros, infinities and NaNs stay what they are."""
    own = _clamped((reinterpret(pair[0], Int32) >> 23 & 0xFF) - 127, 126)
    factor = _power_of_two(-own)
    return pair[0] * factor, pair[1] * factor, exponent + own


def _clamped(value: Any, limit: int) -> Any:
    return compute("max.s32", Int32, compute("min.s32", Int32, value, limit), -limit)


def _power_of_two(exponent: Any) -> Any:
    return reinterpret(exponent + 127 << 23, Float32)


class CompensatedMoments(Trait):
    """Welford's accumulator, with half of the mean as a pair.

    A mean that is rounded to float32 spoils the distances from it wherever they are small beside
    it. Halved, two means cannot differ by more than the largest number.
    """

    nfields = 4

    def __init__(self, plain: WelfordOps) -> None:
        super().__init__()
        self.plain = plain

    def init(self) -> Fields:
        return (Float32(0),) * 4

    def leaf(self, val: Any, idx: Any) -> Fields:
        return val * 0.5, Float32(0), val - val, Float32(1)  # an infinity makes the variance NaN

    def combine(self, a: Fields, b: Fields) -> Fields:
        (m2_a, count_a), (m2_b, count_b) = a[2:], b[2:]
        count = count_a + count_b
        reciprocal = cute.math.rcp(count, approx=True, ftz=True)
        share = count_b * reciprocal
        share_error = cute.math.fma(-share, count, count_b) * reciprocal
        delta = pairs.add(b[:2], (-a[0], -a[1]))
        step = pairs.multiply(delta, (share, share_error))
        spread = 4 * (delta[0] + delta[1]) * (step[0] + step[1]) * count_a
        # The empty accumulator is all zeros, so a plain sum gives the other side exactly.
        both = (count_a != 0) & (count_b != 0)
        mean = pairs.add(a[:2], (select(both, step[0], b[0]), select(both, step[1], b[1])))
        return *mean, m2_a + m2_b + select(both, spread, 0), count

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        if len(vals) == 1 or len(vals).bit_count() > 1:  # only a power of two divides exactly
            return super().tile(vals, index)
        high, low = pairs.total([val * (0.5 / len(vals)) for val in vals])
        distances = [cute.math.fma(high, Float32(-2), val) - 2 * low for val in vals]
        m2 = tree(operator.add, [distance * distance for distance in distances])
        return high, low, m2, Float32(len(vals))

    def project(self, acc: Fields, n: Any) -> Any:
        return self.plain.project((2 * pairs.rounded(acc[:2]), *acc[2:]), n)
