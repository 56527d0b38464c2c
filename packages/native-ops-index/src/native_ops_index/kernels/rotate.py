"""`roll` and `flip`: a gather whose indices are computed. Each thread moves a few pieces."""

from __future__ import annotations

from cutlass import Int32, Int64, Uint32, cute

from native_cutedsl.launch import CUstream, read_records
from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import Words, advance, load_input, store_global
from native_cutedsl.ptx import compute, smaller
from native_ops_index.kernels.nest import positions
from native_ops_index.spec import THREADS, RotateSpec, Turn, unroll_for


class Rotate:
    def __init__(self, spec: RotateSpec) -> None:
        self.spec, self.unroll = spec, 2 * unroll_for(spec.piece_bytes)

    @cute.jit
    def __call__(
        self, source: Int64, target: Int64, count: Int32, sizes: Int64, stream: CUstream
    ) -> None:
        turns = tuple(read_records(sizes, [Turn] * self.spec.depth))
        self.move(source, target, count, turns).launch(
            grid=(cute.ceil_div(count, THREADS * self.unroll), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def move(self, source: Int64, target: Int64, count: Int32, turns: tuple[Turn, ...]) -> None:
        self.move_pieces(source, target, count, turns)

    def move_pieces(
        self, source: Int64, target: Int64, count: Int32, turns: tuple[Turn, ...]
    ) -> None:
        first = block.index() * (THREADS * self.unroll) + block.thread()
        numbers, nbytes = [first + k * THREADS for k in range(self.unroll)], self.spec.piece_bytes
        pieces = [load_input(_origin(source, turns, n), nbytes, n < count) for n in numbers]
        target = advance(target, first, Int32(nbytes))
        for k, (number, piece) in enumerate(zip(numbers, pieces, strict=True)):
            store_global(target + k * THREADS * nbytes, self.reverse(piece), number < count, nbytes)

    def reverse(self, piece: Words) -> Words:
        size, nbytes = self.spec.element_bytes, self.spec.piece_bytes
        if size == nbytes:
            return piece
        if size == 8:
            return [*piece[2:], *piece[:2]]
        if size == 4:
            return piece[::-1]
        return [
            compute("prmt.b32", Uint32, word, 0, 0x1032 if size == 2 else 0x0123)
            for word in piece[::-1]
        ]


def _origin(source: Int64, turns: tuple[Turn, ...], number: Int32) -> Int64:
    for turn, position in zip(turns, positions(turns, number), strict=True):
        unwrapped = Uint32(turn.start + turn.step * position)
        position = smaller(unwrapped, unwrapped - Uint32(turn.size))  # a negative one is huge
        source = advance(source, position, turn.stride)
    return source
