"""Copy the table from the host to the GPU, as the arguments of a few launches.

A CUDA graph keeps a launch's arguments, where a `memcpy` would read the host's memory again at
each replay. Arguments cannot be indexed at run time, so each warp has code for its own few.
"""

from __future__ import annotations

from functools import partial

import cutlass
from cutlass import Int32, Int64, cute

from native_cutedsl.launch import CUstream
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.elements import put
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import when
from native_cutedsl.primitives.memory import store_global
from native_cutedsl.ptx import smaller
from native_ops_optim.spec import UPLOAD_WORDS, UploadSpec

_WARP_WORDS = 16


class Upload:
    def __init__(self, spec: UploadSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(self, table: Int64, source: Int64, length: Int32, stream: CUstream) -> None:
        """`table` has room for a whole number of launches, and the last word fills the rest."""
        start = Int32(0)
        while start < length:
            self.upload(table + 8 * Int64(start), _host_words(source, start, length)).launch(
                grid=(1, 1, 1),
                block=(UPLOAD_WORDS // _WARP_WORDS * warp.SIZE, 1, 1),
                use_pdl=self.spec.overlap,
                stream=stream,
            )
            start += UPLOAD_WORDS

    @cute.kernel
    def upload(self, target: Int64, words: tuple[Int64, ...]) -> None:
        block.follow_previous_launch(self.spec.overlap, is_followed=True)
        _store_by_warps(target, words)


def _host_words(source: Int64, start: Int32, length: Int32) -> tuple[Int64, ...]:
    pointer = cute.make_ptr(Int64, source, cutlass.AddressSpace.generic)
    words = cute.make_tensor(pointer, cute.make_layout(length))
    return tuple(Int64(words[smaller(start + k, length - 1)]) for k in range(UPLOAD_WORDS))


def _store_by_warps(target: Int64, words: tuple[Int64, ...]) -> None:
    def store(first: int, nothing: Fields) -> Fields:
        put(store_global, target + 8 * first, words[first : first + _WARP_WORDS], "int64")
        return nothing

    for first in range(0, len(words), _WARP_WORDS):
        when(block.thread() == first // _WARP_WORDS * warp.SIZE, partial(store, first), ())
