"""What the plans and the kernels agree on: what is compiled in, and a call's numbers."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.tiles import Access, Room

MAX_ELEMENTS = 2**31 - 2**16
"""Elements that a tensor may span. Offsets are 32-bit, and counters overshoot by a block."""

MAX_INPUTS = 4
MAX_PARTS = 8
"""Of a `cat`. More than `MAX_INPUTS` share one launch only if they have the same strides."""
FLAT_THREADS = 128
MAX_TILE_THREADS = 256

TILED_KINDS = "copy", "add", "mul", "div"
"""Those that may have a transposed source."""
ACTIVATIONS = [name + end for name in ("silu", "gelu", "tanh_gelu") for end in ("", "_backward")]

IF_LESS, IF_EQUAL, NEGATED = 1, 2, 4
"""The bits of a comparison's number."""


class Recipe(NamedTuple):
    """What is computed, wherever the elements lie."""

    kind: str
    """One of `TILED_KINDS` or `ACTIVATIONS`, "where" or "compare". A copy of several sources takes
    each element from one of them, as `cat` does. A product of one source has a number for its other
    factor, and a "where" of a mask and one source has a number for where the mask is true."""
    sources: tuple[str, ...]
    common: str
    """aten casts each operand to this type."""
    result: str

    @property
    def itemsizes(self) -> list[int]:
        return [ITEMSIZE[dtype] for dtype in (*self.sources, self.result)]

    @property
    def room(self) -> Room:
        """The tile's shared memory. A thread's runs of the sources lie side by side, and its
        results overwrite them."""
        *sources, result = self.itemsizes
        return Room(5 if max(self.itemsizes) == 2 else 4, max(sum(sources), result))


@dataclass(frozen=True)
class FlatSpec:
    is_optional: ClassVar[bool] = True
    recipe: Recipe
    width: int
    """Neighbouring elements that a thread takes together."""
    rank: int
    unroll: int
    """Such loads of each source that a thread has in flight."""

    def build(self) -> Any:
        return resolve_name("native_ops_pointwise.kernels.flat:Flat")(self)


@dataclass(frozen=True)
class PartsSpec(FlatSpec):
    """A `cat` of up to `MAX_PARTS` tensors with the same strides, as the recipe's one source."""

    def build(self) -> Any:
        return resolve_name("native_ops_pointwise.kernels.parts:Parts")(self)


@dataclass(frozen=True)
class TilesSpec:
    is_optional: ClassVar[bool] = True
    recipe: Recipe
    accesses: tuple[Access, ...]
    """One for each source, and one for the result."""

    def build(self) -> Any:
        return resolve_name("native_ops_pointwise.kernels.tiles:Tiled")(self)


class Grid(NamedTuple):
    """The work of one launch."""

    count: Any
    """Vectors of the spec's width, or tiles."""
    start: Any = 0
    """Elements from the result's address to the first that is written."""


class Part(NamedTuple):
    """The positions of a `cat`'s dim that come from one source."""

    start: Any = 0
    size: Any = 0
    shift: Any = 0
    """Added to each offset, which counts those positions from 0."""


class LevelStride(NamedTuple):
    stride: Any
