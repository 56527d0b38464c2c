"""The launch that both kernels share: one block for each row."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from native_flydsl import order
from native_flydsl.control import Value, when
from native_flydsl.launch import Input, Output
from native_flydsl.memory import Array


@dataclass(frozen=True)
class Row:
    """A block's row and its outputs."""

    order: order.Order
    address: Value
    values: Array
    indices: Array
    n: Value
    k: Value
    group_bits: Value
    """A group is `2 ** group_bits` vectors."""

    @property
    def elements(self) -> Array:
        return Array.at(self.address, self.order.bits)

    def emit(self, position: Value, key: Value) -> None:
        """Write the result at `position`. A key has lost NaN payloads and the sign of zero, so the
        value is copied from the row.
        """
        with when(position < self.k):
            index = order.index_of(key)
            self.values[position] = self.elements[index]
            self.indices[position] = index


def over_rows(name: str, ordering: order.Order, threads: int, body: Callable[[Row], None]) -> Any:
    """A `@flyc.jit` function that runs `body` on every row.

    Each axis of the grid walks one leading dim, so no kernel divides to find its row.
    """

    def locate(given: SimpleNamespace) -> Row:
        block = [fx.Int64(fx.Uint32(i)) for i in (fx.block_idx.x, fx.block_idx.y, fx.block_idx.z)]
        source = sum(map(operator.mul, block, given.strides))
        target = sum(map(operator.mul, block, given.out_strides))
        itemsize = ordering.bits.width // 8
        values = Array.at(given.values + target * itemsize, ordering.bits)
        indices = Array.at(given.indices + target * 8, fx.Uint64)
        return Row(ordering, given.x + source * itemsize, values, indices, *given.sizes)

    @flyc.kernel(name=name, known_block_size=[threads, 1, 1])
    def kernel(given: SimpleNamespace) -> None:
        body(locate(given))

    @flyc.jit
    def launch(
        x: Input, values: Output, indices: Output,
        n: fx.Uint32, k: fx.Uint32, group_bits: fx.Uint32,
        size_x: fx.Int32, size_y: fx.Int32, size_z: fx.Int32,
        in_x: fx.Int64, in_y: fx.Int64, in_z: fx.Int64,
        out_x: fx.Int64, out_y: fx.Int64, out_z: fx.Int64,
        stream: fx.Stream,
    ) -> None:  # fmt: skip
        given = SimpleNamespace(
            x=fx.Int64(x),
            values=fx.Int64(values),
            indices=fx.Int64(indices),
            strides=[in_x, in_y, in_z],
            out_strides=[out_x, out_y, out_z],
            sizes=[n, k, group_bits],
        )
        with when(size_x > 0):
            kernel(given).launch(grid=(size_x, size_y, size_z), block=threads, stream=stream)

    return launch
