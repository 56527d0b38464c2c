"""A thread for each vector of four elements. What lies above the diagonal is never read."""

from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block
from native_cutedsl.primitives.memory import load_global, store_global, wide
from native_cutedsl.ptx import divide, select


class Tril:
    def __init__(self, threads: int) -> None:
        self.threads = threads

    @cute.jit
    def __call__(
        self,
        x: Int64,
        out: Int64,
        vectors: Int32,
        rows: Int32,
        per_row: Int32,
        diagonal: Int32,
        stream: CUstream,
    ) -> None:
        self.tril(x, out, vectors, rows, per_row, diagonal).launch(
            grid=[(vectors - 1) // self.threads + 1, 1, 1],
            block=[self.threads, 1, 1],
            stream=stream,
        )

    @cute.kernel
    def tril(
        self, x: Int64, out: Int64, vectors: Int32, rows: Int32, per_row: Int32, diagonal: Int32
    ) -> None:
        vector = block.index() * self.threads + block.thread()
        line, place = divide(vector, per_row)
        kept = divide(line, rows)[1] + diagonal + 1 - 4 * place  # of this vector's elements
        changes = (vector < vectors) & ((x != out) | (kept < 4))
        words = load_global(x + 16 * wide(vector), 16, changes & (kept > 0))
        words = [select(kept > i, word, 0) for i, word in enumerate(words)]
        store_global(out + 16 * wide(vector), words, changes)
