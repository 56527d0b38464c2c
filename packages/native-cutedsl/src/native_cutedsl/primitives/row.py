"""Read a row of any length and alignment in 16-byte loads, and nothing outside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import block
from native_cutedsl.primitives.elements import Number, unpack
from native_cutedsl.primitives.memory import (
    Where,
    Word,
    Words,
    await_copies,
    load_input,
    start_copy,
    store_shared,
    wide,
)
from native_cutedsl.primitives.sizes import VECTOR_BYTES, vector_width
from native_cutedsl.ptx import larger, select, smaller

Position = Any
"""A length or an index in a row: an `Int32`, or an `Int64` if the row's length is one."""

RowState = list[Number]
"""What a walk carries from one visit to the next."""

Visit = Callable[[list[Number], Position, Boolean, RowState], RowState]
"""`visit(items, first_index, valid, state)` gives the next state."""


@dataclass(frozen=True)
class RowWalk:
    """A row is `head` ragged elements, `vectors` whole 16-byte vectors, and a ragged tail.

    Fewer than 32 elements are ragged, so one warp can take them all.
    A strided row has no head, and its vectors are four elements, each loaded by itself.
    """

    dtype: str
    start: Int64
    n: Position
    stride: Int64 | None
    """In bytes. None if the row is known to be contiguous when the kernel is compiled."""
    head: Int32
    vectors: Int32

    @staticmethod
    def at(start: Int64, n: Position, dtype: str, stride: Int64 | None = None) -> RowWalk:
        """`n` elements from `start`, which no launch of this call writes."""
        itemsize, head = ITEMSIZE[dtype], Int32(0)
        if stride is None:
            head = Int32(smaller(_like(n, Int32(-start) & 15) >> _log2(itemsize), n))
        vectors = Int32((n - _like(n, head)) >> _log2(vector_width(itemsize, stride is not None)))
        return RowWalk(dtype, start, n, stride, head, vectors)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def strided(self) -> bool:
        return self.stride is not None

    @property
    def width(self) -> int:
        """Elements in a vector."""
        return vector_width(self.itemsize, self.strided)

    def first_index(self, vector: Int32) -> Position:
        return _like(self.n, self.head) + _like(self.n, vector) * self.width

    def ragged_count(self) -> Int32:
        return Int32(self.n) - self.vectors * self.width

    def ragged_index(self, position: Int32) -> Position:
        """The index of the `position`-th ragged element, head first. Past the last, it is `n` or
        more."""
        skipped = select(position < self.head, 0, _like(self.n, self.vectors) * self.width)
        return _like(self.n, position) + skipped

    def load_element(self, index: Position, where: Where = None, fill: Word = 0) -> Words:
        stride = self.stride if self.strided else self.itemsize
        return load_input(self.start + Int64(index) * stride, self.itemsize, where, fill)

    def vector_address(self, vector: Int32) -> Int64:
        """The address of a vector, in a contiguous row."""
        body = self.start + Int64(_like(self.n, self.head) * self.itemsize)
        return body + Int64(vector) * VECTOR_BYTES

    def load_vector(self, vector: Int32) -> Words:
        """A number past the end gives the last vector again, so the row must have one."""
        vector = smaller(vector, self.vectors - 1)
        if not self.strided:
            return load_input(self.vector_address(vector), VECTOR_BYTES)
        first = _like(self.n, vector) * self.width
        return [word for i in range(self.width) for word in self.load_element(first + i)]

    def value(self, element: Words) -> Number:
        return unpack(element, self.dtype, 1)[0]

    def values(self, words: Words) -> list[Number]:
        """The widened elements of one or more vectors."""
        if not self.strided:
            return unpack(words, self.dtype, 4 * len(words) // self.itemsize)
        return [self.value(element) for element in self.strided_elements(words)]

    def strided_elements(self, words: Words) -> list[Words]:
        step = max(self.itemsize // 4, 1)
        return [words[i : i + step] for i in range(0, len(words), step)]

    @cute.jit
    def visit_vectors(
        self,
        vectors: list[Int32],
        count: Int32,
        decode: Callable[[Words], list[Number]],
        visit: Visit,
        state: RowState,
    ) -> RowState:
        """Load all of `vectors` at once, then visit what `decode` makes of the first `count`.

        Those past the end of the row are not valid. The loop stays rolled: unrolled, the assembler
        delays the later loads.
        """
        queue = [[vector, *self.load_vector(vector)] for vector in vectors]
        for _ in cutlass.range(smaller(count, len(vectors)), unroll=1):
            vector = queue[0][0]
            items = decode(queue[0][1:])
            state = visit(items, self.first_index(vector), vector < self.vectors, state)
            queue = queue[1:] + queue[-1:]
        return state


@cute.jit
def stage(source: Int64, nbytes: Int32, target: Int32, threads: Int32) -> Int32:
    """A block copies `nbytes` to shared memory at the same alignment, and gets their address there.

    `target` is 16-byte aligned, with room for 15 bytes more. Contains one barrier.
    """
    skew = Int32(source) & 15
    aligned, end = source - wide(skew), skew + nbytes
    body_start = smaller(skew + 15 & -16, end)
    body_end = larger(end & -16, body_start)
    at = body_start + 16 * block.thread()
    while at < body_end:
        start_copy(target + at, aligned + wide(at))
        at += 16 * threads

    # Each half of the first warp takes one unaligned end, so nothing is read beyond the tensor.
    in_head = block.thread() < 16
    at = select(in_head, skew, body_end - 16) + block.thread()
    if at < select(in_head, body_start, end):
        store_shared(target + at, load_input(aligned + wide(at), 1), nbytes=1)
    await_copies()
    block.sync()
    return target + skew


def _like(n: Position, value: Int32) -> Position:
    """A non-negative `value` in the type of `n`."""
    return wide(value) if type(n) is Int64 else value


def _log2(power: int) -> int:
    return power.bit_length() - 1
