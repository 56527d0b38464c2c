"""What each op accumulates, and how a thread takes its run of elements through the scan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from native_core.kit.dtypes import FLOATS, widened
from native_cutedsl.primitives import pairs
from native_cutedsl.primitives.elements import NUMBERS, Number, NumberType
from native_cutedsl.primitives.joins import Fields, tree
from native_cutedsl.primitives.loops import when
from native_cutedsl.primitives.order import maximum
from native_cutedsl.primitives.scan import Accumulators
from native_cutedsl.ptx import larger, reinterpret, select, smaller
from native_ops_scan.spec import Recipe


class Run(NamedTuple):
    """A thread's consecutive elements. They span several rows if the tile's rows are shorter."""

    values: Sequence[Number]
    start: Int32
    """The first one's position in its row."""
    depth: Int32
    """The tile's extent along the scan."""


class Operator:
    """A run gives its total to the scan, gets back what precedes it, and carries on from there."""

    types: Sequence[NumberType]

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.number = recipe, NUMBERS[widened(recipe.result)]
        self.types = [self.number]

    def identity(self) -> Fields:
        raise NotImplementedError

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        raise NotImplementedError

    def single(self, value: Number, position: Int32) -> Fields:
        return (value,)

    def total(self, run: Run) -> Fields:
        return tree(self.combine, [self.single(v, run.start + k) for k, v in enumerate(run.values)])

    def resume(self, before: Fields) -> Fields:
        """The state that `step` and `results` take."""
        return before

    def step(self, state: Fields, value: Number, position: Int32) -> Fields:
        return self.combine(state, self.single(value, position))

    def results(self, state: Fields) -> Fields:
        """One for each output."""
        return state

    def begin(self, run: Run) -> Accumulators:
        return [self.identity(), self.total(run)]

    def finish(self, run: Run, accs: Accumulators) -> list[Fields]:
        state, fresh, results = self.resume(accs[0]), self.resume(self.identity()), []
        for k, value in enumerate(run.values):
            if k and k % 2 == 0:  # another row may start here
                state = tuple(map(partial(select, run.depth <= k & -k), fresh, state))
            state = self.step(state, value, run.start + (k & run.depth - 1))
            results.append(self.results(state))
        return results


class IntegerSum(Operator):
    def identity(self) -> Fields:
        return (self.number(0),)

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        return (earlier[0] + later[0],)


class Sum(IntegerSum):
    """Every element goes through the scan's tree itself, and each node adds one number to a whole
    range. Rounding keeps order, so a zero leaves the sum as it is, and no positive one lowers it.
    """

    def begin(self, run: Run) -> Accumulators:
        accs: Accumulators = [(value,) for value in run.values]
        for bit in range(self.recipe.run_bits):
            accs = when(run.depth > 1 << bit, partial(self._join_halves, 1 << bit), accs)
        return accs

    def _join_halves(self, half: int, accs: Accumulators) -> Accumulators:
        return [
            self.combine(accs[(k & -half) - 1], acc) if k & half else acc
            for k, acc in enumerate(accs)
        ]

    def finish(self, run: Run, accs: Accumulators) -> list[Fields]:
        return accs


class IntegerProduct(Operator):
    def identity(self) -> Fields:
        return (self.number(1),)

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        return (earlier[0] * later[0],)


class Product(Operator):
    """A total is a number near 1 and a power of two. Otherwise a range could overflow by itself,
    and turn an earlier zero into NaN. For a float32 result, the number is a compensated pair."""

    _MAX_EXPONENT = 1 << 29  # of an exponent, so that two can be added

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.is_pair = recipe.result == "float32"
        self.types = [*[self.number] * (1 + self.is_pair), Int32]
        narrow = self.number is Float32
        self.bits, self.fraction, self.bias = (Int32, 23, 127) if narrow else (Int64, 52, 1023)

    def identity(self) -> Fields:
        return self.number(1), *[self.number(0)] * self.is_pair, Int32(0)

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        a, b = earlier[:-1], later[:-1]
        product = pairs.multiply((a[0], a[1]), (b[0], b[1])) if self.is_pair else (a[0] * b[0],)
        *number, exponent = self._normalised(product, earlier[-1] + later[-1])
        return *number, larger(smaller(exponent, self._MAX_EXPONENT), -self._MAX_EXPONENT)

    def total(self, run: Run) -> Fields:
        acc = self.identity()
        for k, value in enumerate(run.values):
            near_one, exponent = self._normalised((value,), acc[-1])
            acc = *self.step(acc[:-1], near_one, run.start), exponent
            if k % 4 == 3:  # subnormals stay well below 1
                acc = self._normalised(acc[:-1], acc[-1])
        return acc

    def resume(self, before: Fields) -> Fields:
        *number, exponent = before
        for part in exponent >> 1, exponent - (exponent >> 1):
            field = self.bits(larger(smaller(part, self.bias), 1 - self.bias) + self.bias)
            number = [x * reinterpret(field << self.fraction, self.number) for x in number]
        return tuple(number)

    def step(self, state: Fields, value: Number, position: Int32) -> Fields:
        return pairs.times((state[0], state[1]), value) if self.is_pair else (state[0] * value,)

    def results(self, state: Fields) -> Fields:
        return (pairs.rounded((state[0], state[1])),) if self.is_pair else state

    def _normalised(self, number: Fields, exponent: Int32) -> Fields:
        """Multiplying leaves zeros, infinities and NaNs as they are."""
        field = reinterpret(number[0], self.bits) & 2 * self.bias + 1 << self.fraction
        field = smaller(field, 2 * self.bias - 1 << self.fraction)
        inverse = reinterpret((2 * self.bias << self.fraction) - field, self.number)
        return *(x * inverse for x in number), exponent + Int32(field >> self.fraction) - self.bias


class LogSum(Operator):
    """(peak, rest) stands for exp(peak) * (1 + rest), which keeps a small rest exact."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.types = [self.number] * 2

    def identity(self) -> Fields:
        return self.number(-math.inf), self.number(0)

    def single(self, value: Number, position: Int32) -> Fields:
        return value, self.number(0)

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        (a, rest_a), (b, rest_b) = earlier, later
        gap = select(a == b, 0.0, -cute.math.abs(a - b))  # equal infinities would give NaN
        if self.number is Float32:
            scale = cute.math.exp2(gap * math.log2(math.e), approx=True, ftz=True)
        else:
            scale = cute.math.exp(gap)
        higher, lower = select(a > b, rest_a, rest_b), select(a > b, rest_b, rest_a)
        return maximum(a, b), cute.math.fma(lower + 1, scale, higher)

    def results(self, state: Fields) -> Fields:
        return (state[0] + cute.math.log1p(state[1]),)


class Extreme(Operator):
    """The value and its index. A NaN wins, and so does the later of two that tie."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.types, self.largest = [self.number, Int32], recipe.kind == "cummax"

    def identity(self) -> Fields:
        if self.recipe.result in FLOATS:
            worst = -math.inf if self.largest else math.inf
        else:
            worst = (1 << self.number.width - 1) - 1 ^ -self.largest
        return self.number(worst), Int32(0)

    def single(self, value: Number, position: Int32) -> Fields:
        return value, position

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        a, b = earlier[0], later[0]
        wins = b >= a if self.largest else b <= a
        if self.recipe.result in FLOATS:
            wins |= ~(b == b)
        return tuple(map(partial(select, wins), later, earlier))


def operator_of(recipe: Recipe) -> Operator:
    is_float = recipe.result in FLOATS
    kinds: dict[str, type[Operator]] = {
        "cumsum": Sum if is_float else IntegerSum,
        "cumprod": Product if is_float else IntegerProduct,
        "logcumsumexp": LogSum,
    }
    return kinds.get(recipe.kind, Extreme)(recipe)
