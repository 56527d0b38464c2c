"""The protocol between a reduction and the kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32

from native_cutedsl.primitives.joins import Fields, tree

Index = Callable[[Any], Any]
"""From a position in a tile, constant or not, to that element's index in the reduced dims."""


class Trait(ABC):
    """A reduction, as operations on an accumulator of `nfields` numbers.

    Kernels join accumulators in an order of their own, which is the same on every run. So `combine`
    is associative and commutative up to rounding, and `init()` is its identity. The methods run
    while a kernel is traced, on CuTe numbers.
    """

    nfields = 1

    #: Optionally, `tile` for one-byte elements that are still four to a word.
    tile_of_bytes: Any = None

    def __init_subclass__(cls) -> None:
        """An inherited shortcut would bypass a newer `leaf` or `combine`, so it is dropped."""
        for shortcut in "tile", "tile_of_bytes":
            newest = next(c for c in cls.__mro__ if vars(c).keys() & {shortcut, "leaf", "combine"})
            if shortcut not in vars(newest):
                setattr(cls, shortcut, getattr(Trait, shortcut))

    def __init__(self, acc: Any = Float32) -> None:
        self.acc = acc

    @property
    def fdtypes(self) -> tuple[Any, ...]:
        """The type of each field: Float32, Float64, Int32 or Int64."""
        return (self.acc,) * self.nfields

    @abstractmethod
    def init(self) -> Fields:
        """The accumulator of no elements."""

    def leaf(self, val: Any, idx: Any) -> Fields:
        """The accumulator of one element. Any transform of the elements belongs here."""
        return (self.acc(val),)

    @abstractmethod
    def combine(self, a: Fields, b: Fields) -> Fields:
        """The accumulator of the elements of both."""

    def reduce(self, acc: Fields, val: Any, idx: Any) -> Fields:
        """`acc` with one more element."""
        return self.combine(acc, self.leaf(val, idx))

    def tile(self, vals: Sequence[Any], index: Index) -> Fields:
        """The accumulator of several elements, given by rising index. Override it for speed."""
        return tree(self.combine, [self.leaf(val, index(k)) for k, val in enumerate(vals)])

    def project(self, acc: Fields, n: Any) -> Any:
        """The result for the `n` elements in `acc`: a number, or a tuple of two."""
        return acc[0]
