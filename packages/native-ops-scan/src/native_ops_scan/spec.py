"""What the plan and the kernel agree on: what is compiled in, and a call's numbers."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.primitives.tiles import Access, Room

Kind = Literal["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"]

MAX_LENGTH = 2**31 - 2**16
"""The most blocks, or elements in a dim. Indices are 32-bit, and overshoot by a tile."""

MAX_THREADS = 512
CLEARING_THREADS = 256

NODES = 128
"""Scratch starts with the counter that hands out tiles. The totals start on the next line."""


class Recipe(NamedTuple):
    """What is computed, wherever the elements lie."""

    kind: Kind
    source: str
    result: str
    run_bits: int = 4
    """A thread scans `2 ** run_bits` consecutive elements."""

    @property
    def outputs(self) -> list[str]:
        return [self.result, "int64"] if self.kind in ("cummax", "cummin") else [self.result]

    @property
    def room(self) -> Room:
        """The tile's shared memory. A thread's results overwrite its run."""
        element_bytes = max(ITEMSIZE[self.source], sum(ITEMSIZE[dtype] for dtype in self.outputs))
        return Room(self.run_bits, element_bytes)

    @property
    def words(self) -> int:
        """The 32-bit words in an accumulator."""
        number = 2 if ITEMSIZE[self.result] == 8 else 1
        if self.kind == "logcumsumexp":
            return 2 * number
        if self.kind == "cumprod" and self.result in FLOATS:
            return number + 1 + (self.result == "float32")
        return number + len(self.outputs) - 1

    def smem(self, threads: int) -> int:
        return self.tile_start(threads) + self.room.nbytes(threads)

    def tile_start(self, threads: int) -> int:
        """The tile's offset in shared memory, after the tile's number and an accumulator for each
        warp and each thread."""
        return VECTOR_BYTES + 4 * self.words * (32 + threads)


@dataclass(frozen=True)
class ScanSpec:
    recipe: Recipe
    access: Access
    chained: bool
    """A row is longer than a tile."""
    overlap: bool = False
    """Whether a launch may start before the one before it has ended."""

    def build(self) -> Any:
        return resolve_name("native_ops_scan.kernels.tiles:Scan")(self)


class Grid(NamedTuple):
    tiles: Any
    """Tiles per row."""
    ahead: Any
    """The prefetch distance, in blocks: a block brings that later block's tile into L2."""
    tail: Any
    """Elements after a lone row's last whole vector, which the tile's extent leaves out."""
    nodes: Any
    """Published totals per row of a chain."""
    scratch_vectors: Any
    """The 16-byte vectors of scratch to clear."""
