"""How the pieces that go to one place are combined. An accumulator has `Recipe.fields`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from cutlass import Int32, Uint32

from native_core.kit.dtypes import ITEMSIZE, widened
from native_cutedsl.primitives import pairs
from native_cutedsl.primitives.elements import NUMBERS, Number, pack, unpack
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.memory import Load, Pointer, Store, Where, Words
from native_cutedsl.primitives.order import maximum, minimum
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.ptx import select
from native_ops_index.spec import Kind, Recipe


class Combiner(ABC):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.number = recipe, NUMBERS[widened(recipe.dtype)]

    def empty(self) -> Fields:
        return tuple(NUMBERS[dtype](0) for dtype in self.recipe.fields)

    @abstractmethod
    def of(self, piece: Words, scale: Number | None = None) -> Fields:
        """The accumulator of one piece. Only sums are scaled."""

    @abstractmethod
    def combine(self, earlier: Fields, later: Fields) -> Fields: ...

    @abstractmethod
    def result(self, acc: Fields) -> Words: ...

    def elements(self, piece: Words) -> list[Number]:
        return unpack(piece, self.recipe.dtype, self.recipe.width)


class Sum(Combiner):
    """Half types accumulate in float32. Float32 keeps its rounding errors too, in a second half of
    the fields, so that neither a long run nor a cancelling one loses accuracy."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.is_paired, self.width = recipe.dtype == "float32", recipe.width

    def of(self, piece: Words, scale: Number | None = None) -> Fields:
        values = [value if scale is None else value * scale for value in self.elements(piece)]
        return (*values, *[self.number(-0.0)] * self.width * self.is_paired)  # adding -0 is free

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        if not self.is_paired:
            return tuple(a + b for a, b in zip(earlier, later, strict=True))
        highs, lows = zip(*map(pairs.add, self.paired(earlier), self.paired(later)), strict=True)
        return (*highs, *lows)

    def result(self, acc: Fields) -> Words:
        return pack(self.totals(acc), self.recipe.dtype)

    def paired(self, acc: Fields) -> list[pairs.Pair]:
        return list(zip(acc[: self.width], acc[self.width :], strict=True))

    def totals(self, acc: Fields) -> list[Number]:
        return list(map(pairs.rounded, self.paired(acc)) if self.is_paired else acc)


class Mean(Sum):
    def of(self, piece: Words, scale: Number | None = None) -> Fields:
        return (*super().of(piece), Int32(1))

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        return (*super().combine(earlier[:-1], later[:-1]), earlier[-1] + later[-1])

    def result(self, acc: Fields) -> Words:
        count = self.number(acc[-1])
        return pack([total / count for total in self.totals(acc[:-1])], self.recipe.dtype)


class Extreme(Combiner):
    """`amax` and `amin`. NaN wins."""

    def empty(self) -> Fields:
        worst = -math.inf if self.recipe.kind == "amax" else math.inf
        return (self.number(worst),) * self.recipe.width

    def of(self, piece: Words, scale: Number | None = None) -> Fields:
        return tuple(self.elements(piece))

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        return tuple(map(maximum if self.recipe.kind == "amax" else minimum, earlier, later))

    def result(self, acc: Fields) -> Words:
        return pack(acc, self.recipe.dtype)


class Last(Combiner):
    """The piece's words, and 1 unless the accumulator is empty."""

    def of(self, piece: Words, scale: Number | None = None) -> Fields:
        return (*map(Int32, piece), Int32(1))

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        return tuple(select(later[-1] != 0, b, a) for a, b in zip(earlier, later, strict=True))

    def result(self, acc: Fields) -> Words:
        return list(map(Uint32, acc[:-1]))


_COMBINERS: dict[Kind, Callable[[Recipe], Combiner]] = {
    "sum": Sum,
    "mean": Mean,
    "amax": Extreme,
    "amin": Extreme,
    "last": Last,
}


class Accumulator:
    """A thread's accumulators, one for each of its pieces, as one tuple of fields."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.combiner = recipe, _COMBINERS[recipe.kind](recipe)
        self.dtypes, self.number = recipe.fields * recipe.pieces, self.combiner.number

    def empty(self) -> Fields:
        return self.combiner.empty() * self.recipe.pieces

    def of(self, pieces: Sequence[Words], scale: Number | None = None) -> Fields:
        return tuple(field for piece in pieces for field in self.combiner.of(piece, scale))

    def combine(self, earlier: Fields, later: Fields) -> Fields:
        joined = map(self.combiner.combine, self._each(earlier), self._each(later))
        return tuple(field for acc in joined for field in acc)

    def results(self, acc: Fields) -> list[Words]:
        return list(map(self.combiner.result, self._each(acc)))

    def save(self, store: Store, address: Pointer, acc: Fields, where: Where = None) -> None:
        fields = zip(acc, self.dtypes, strict=True)
        words = [word for field, dtype in fields for word in pack([field], dtype)]
        words += [Uint32(0)] * (-len(words) % 4)
        for first in range(0, len(words), 4):
            store(address + 4 * first, words[first : first + 4], where)

    def restore(self, load: Load, address: Pointer, where: Where = None) -> Fields:
        offsets, fields = range(0, self.recipe.slot_bytes, VECTOR_BYTES), []
        words = [word for at in offsets for word in load(address + at, VECTOR_BYTES, where)]
        for dtype in self.dtypes:
            fields += unpack(words, dtype, 1)
            words = words[ITEMSIZE[dtype] // 4 :]
        return tuple(fields)

    def _each(self, acc: Fields) -> list[Fields]:
        size = len(self.recipe.fields)
        return [acc[first : first + size] for first in range(0, len(acc), size)]
