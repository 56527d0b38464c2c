"""One row of the input: where it lies, how it is read, and how its winners are written.

Kernels rank elements by *rank keys*: 64 bits, with the element's key in the high word and its
inverted index in the low one. They are distinct and never 0, so ties need no special case, and
neither atomics nor the order of visits can change a result. The index is aligned to the top of
its word, so that a histogram over a range of rank keys also spreads out a run of ties.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, Uint64, cute

from native_cutedsl import ptx
from native_cutedsl.primitives.memory import load_input, store_global
from native_cutedsl.primitives.order import Order
from native_ops_topk.cuda.kernels.entry import Call
from native_ops_topk.cuda.specs import VECTOR_BYTES, vector_width

Visit = Callable[[list[Any], Any, Any, list[Any]], list[Any]]
"""`visit(keys, first_index, valid, state)` gives the next state. Whole warps call it."""


@cute.jit
def _offsets(call: Call, number: Int32) -> tuple[Int64, Int64]:
    source = Int64(number) * call.strides[0]
    target = Int64(number) * call.out_strides[0]
    if call.sizes[0] != call.rows:  # most batches have one axis, and skip the divisions
        rest, first = ptx.divide(number, call.sizes[0])
        third, second = ptx.divide(rest, call.sizes[1])
        source = _dot([first, second, third], call.strides)
        target = _dot([first, second, third], call.out_strides)
    return source, target


def _dot(coordinates: list[Int32], strides: tuple[Int64, ...]) -> Int64:
    return sum(Int64(c) * stride for c, stride in zip(coordinates, strides, strict=True))


@dataclass(frozen=True)
class Row:
    """A row is `head` ragged elements, `vectors` whole 16-byte vectors, and a ragged tail.

    Only whole vectors are loaded as such, so nothing outside the row is ever read.
    A strided row has no head, and its vectors are four elements, loaded into a word each.
    """

    order: Order
    strided: bool
    call: Call
    start: Int64
    out_offset: Int64
    head: Int32
    vectors: Int32
    index_shift: Int32

    @staticmethod
    def at(call: Call, number: Int32, order: Order, strided: bool) -> "Row":
        source, target = _offsets(call, number)
        start = call.x + source
        item_log = order.itemsize.bit_length() - 1
        head = Int32(0) if strided else ptx.smaller((-Int32(start) & 15) >> item_log, call.n)
        vectors = (call.n - head) >> (vector_width(order.itemsize, strided).bit_length() - 1)
        # The last group may end beyond the row, and its last index needs room in a key too.
        index_shift = ptx.leading_zeros(call.n + (VECTOR_BYTES << call.group_log))
        return Row(order, strided, call, start, target, head, vectors, index_shift)

    @property
    def width(self) -> int:
        """Elements in a vector."""
        return vector_width(self.order.itemsize, self.strided)

    def groups(self) -> Int32:
        return (self.vectors + (1 << self.call.group_log) - 1) >> self.call.group_log

    def first_index(self, vector: Any) -> Int32:
        return self.head + vector * self.width

    def load_element(self, index: Any, where: Any = None, fill: Any = 0) -> Uint32:
        stride = self.call.stride if self.strided else self.order.itemsize
        return load_input(self.start + Int64(index) * stride, self.order.itemsize, where, fill)[0]

    def vector_address(self, vector: Any) -> Int64:
        return self.start + Int64(self.head * self.order.itemsize) + Int64(vector) * VECTOR_BYTES

    def load_vector(self, vector: Any) -> list[Uint32]:
        """The vector's words. A number past the end gives the last vector again."""
        vector = ptx.smaller(vector, self.vectors - 1)
        if not self.strided:
            return load_input(self.vector_address(vector), VECTOR_BYTES)
        return [self.load_element(vector * self.width + i) for i in range(self.width)]

    @cute.jit
    def visit_vectors(
        self, vectors: list[Int32], count: Int32, visit: Visit, state: list[Any]
    ) -> list[Any]:
        """Load all of `vectors` at once, then visit the first `count`. Those past the end of the
        row are not valid. The loop stays rolled: unrolled, the assembler delays the later loads.
        """
        queue = [[vector, *self.load_vector(vector)] for vector in vectors]
        for _ in cutlass.range(ptx.smaller(count, len(vectors)), unroll=1):
            vector = queue[0][0]
            keys = self.keys(queue[0][1:])
            state = visit(keys, self.first_index(vector), vector < self.vectors, state)
            queue = queue[1:] + queue[-1:]
        return state

    def load_ragged(self, place: Any) -> tuple[Uint32, Int32, Any]:
        """The key and index of the `place`-th ragged element, head first, and whether it exists."""
        index = ptx.select(place < self.head, place, place + self.vectors * self.width)
        exists = index < self.call.n
        return self.key(self.load_element(index, exists)), index, exists

    def key(self, element: Any) -> Uint32:
        return self.order.key(self.order.value(element))

    def keys(self, words: list[Uint32]) -> list[Uint32]:
        if self.strided:
            return [self.key(word) for word in words]
        return [self.order.key(value) for value in self.order.values(words)]

    def best(self, words: list[Uint32]) -> Any:
        """The best value in one or more vectors."""
        if self.strided:
            return reduce(self.order.better, map(self.order.value, words))
        return self.order.best(words)

    def rank_key(self, key: Any, index: Any) -> Uint64:
        return ptx.join(~(index << self.index_shift), key)

    def rank_keys(self, keys: list[Uint32], first: Any, step: Any = 1) -> list[Uint64]:
        """For indices `first`, `first + step`..., at one subtraction each."""
        low, unit = ~(first << self.index_shift), Int32(step) << self.index_shift
        return [ptx.join(low - i * unit, key) for i, key in enumerate(keys)]

    def write_ranked(self, rank: Any, rank_key: Any, where: Any) -> None:
        low, key = ptx.split(rank_key)
        self.write(rank, key, Int32(~low >> Uint32(self.index_shift)), where)

    def write(self, rank: Any, key: Any, index: Any, where: Any) -> None:
        """Store an output pair. The key gives the value's bits, except for zeros and NaNs."""
        order, call = self.order, self.call
        bits = order.bits_of(key)
        if order.is_float:
            bits = self.load_element(index, where & order.is_shared(key), bits)
        offset = self.out_offset + Int64(rank) * call.out_stride
        store_global(call.values + offset * order.itemsize, [bits], where, order.itemsize)
        store_global(call.indices + offset * 8, [index, 0], where)
