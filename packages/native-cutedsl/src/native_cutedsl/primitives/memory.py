"""Loads, stores and atomics on raw addresses: `Int64` for global memory, `Int32` for shared.

Data travels as lists of 32-bit words. An access is 1, 2, 4, 8 or 16 bytes wide and aligned to its
width; a narrow load fills its word with zeros. `where` predicates the access, without a branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from native_cutedsl.ptx import compute, emit, join, split

Word = Any
"""A 32-bit CuTe number, or a Python int."""

Words = list[Uint32]

Pointer = Any
"""An `Int64` in global memory, or an `Int32` in shared memory."""

Where = Any
"""A run-time `Boolean`, or None for always."""

Load = Callable[..., Words]
Store = Callable[..., None]
"""One of the `load_` and `store_` functions, for code that serves more than one memory."""

_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def wide(value: Int32) -> Int64:
    """A non-negative Int32 as an Int64, without the cost of extending its sign."""
    return Int64(Uint32(value))


def advance(address: Int64, steps: Int32, stride: Int32) -> Int64:
    """`address + steps * stride` in one instruction. Neither factor is negative."""
    return compute("mad.wide.u32", Int64, steps, stride, address)


def shared_base() -> Int32:
    """The 16-byte aligned start of the block's dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Uint32, alignment=16).toint())


def lone_shared_base() -> Int32:
    """As `shared_base`, for a launch without clusters.

    From sm_90, an address has its block's rank in a cluster in its top byte, and the assembler
    reads that rank again wherever it is short of registers. Without it, this is a constant.
    """
    return shared_base() & 0xFFFFFF


def load_input(address: Pointer, nbytes: int, where: Where = None, fill: Word = 0) -> Words:
    """Load global memory that no launch of this call writes. Skipped words hold `fill`."""
    return _load("global.nc", address, nbytes, where, fill)


def load_global(address: Pointer, nbytes: int, where: Where = None, fill: Word = 0) -> Words:
    return _load("global", address, nbytes, where, fill)


def load_once(address: Pointer, nbytes: int, where: Where = None, fill: Word = 0) -> Words:
    """As `load_global`, but the L2 cache drops it first, and so keeps what is read again."""
    return _load("global.cs", address, nbytes, where, fill)


def load_shared(address: Pointer, nbytes: int, where: Where = None, fill: Word = 0) -> Words:
    return _load("shared", address, nbytes, where, fill)


def load_published(address: Pointer, where: Where = None) -> Uint32:
    """A word that another block of this launch may `publish` at any time."""
    return _load("relaxed.gpu.global", address, 4, where, 0)[0]


def publish(address: Pointer, word: Word, where: Where = None) -> None:
    """It orders no other access, so the word must say all that its reader needs."""
    _store("relaxed.gpu.global", address, [word], where, 0)


def publish_flagged(address: Pointer, word: Word, where: Where) -> None:
    """As `publish`, for a word of any value. It goes with a flag, into 8 bytes that were zero."""
    _predicated("st.relaxed.gpu.global.b64 [$0], $1;", [], [address, join(word, 1)], where)


def load_flagged(address: Pointer, where: Where) -> tuple[Uint32, Boolean]:
    """The word, and whether it has been published."""
    text = "@$2 ld.relaxed.gpu.global.b64 $0, [$1];"
    word, flag = split(emit(text, [Uint64], address, Boolean(where), Uint64(0), updates=True)[0])
    return word, flag != 0


def add_released(address: Pointer, value: Word) -> None:
    """As `add_global`, once the block's writes from before its last barrier can be seen by all."""
    emit("red.release.gpu.global.add.u32 [$0], $1;", [], address, value)


def await_count(address: Pointer, count: Word) -> None:
    """Wait until `add_released` has brought a counter to `count`. After a barrier, the block sees
    the writes that it stands for. The blocks that add to it must have started."""
    attempt = "ld.acquire.gpu.global.b32 seen, [$0]; setp.lt.u32 early, seen, $1;"
    text = f"{{ .reg .pred early; .reg .b32 seen; again: {attempt} @early bra again; }}"
    emit(text, [], address, count)


def prefetch_global(address: Pointer, where: Where = None) -> None:
    """Start bringing the line at `address` into L2."""
    _predicated("prefetch.global.L2 [$0];", [], [address], where)


def store_global(
    address: Pointer, words: Sequence[Word], where: Where = None, nbytes: int = 0
) -> None:
    """Store `words`, or the low `nbytes` of a single one."""
    _store("global", address, words, where, nbytes)


def store_once(
    address: Pointer, words: Sequence[Word], where: Where = None, nbytes: int = 0
) -> None:
    """As `store_global`, but the L2 cache drops it first, and so keeps what is read again."""
    _store("global.cs", address, words, where, nbytes)


def store_shared(
    address: Pointer, words: Sequence[Word], where: Where = None, nbytes: int = 0
) -> None:
    _store("shared", address, words, where, nbytes)


def add_global(address: Pointer, value: Word, where: Where = None) -> None:
    """Add to a 32-bit counter atomically."""
    _predicated("red.global.add.u32 [$0], $1;", [], [address, value], where)


def fetch_add_global(address: Pointer, value: Word, where: Where = None) -> Int32:
    """As `add_global`, and return what it held (0 where skipped)."""
    return Int32(_predicated("atom.global.add.u32 $0, [$1], $2;", [0], [address, value], where)[0])


def increment_shared(address: Pointer, where: Where = None) -> None:
    _predicated("red.shared.add.u32 [$0], 1;", [], [address], where)


def fetch_add_shared(address: Pointer, value: Word, where: Where = None) -> Int32:
    """Add to a 32-bit counter atomically, and return what it held (0 where skipped)."""
    return Int32(_predicated("atom.shared.add.u32 $0, [$1], $2;", [0], [address, value], where)[0])


def raise_shared(address: Pointer, value: Word, where: Where = None) -> None:
    """Raise an unsigned word to at least `value`, atomically."""
    _predicated("red.shared.max.u32 [$0], $1;", [], [address, value], where)


def raise_global(address: Pointer, value: Word, where: Where = None) -> None:
    """As `raise_shared`, and also for a `Uint64`."""
    bits = 64 if isinstance(value, Uint64) else 32
    _predicated(f"red.global.max.u{bits} [$0], $1;", [], [address, value], where)


def start_copy(
    shared: Int32, source: Int64, nbytes: Int32 | None = None, where: Where = None
) -> None:
    """Copy 16 aligned bytes from global to shared memory, holding no registers meanwhile.

    With `nbytes`, only this many are read, and zeros take the place of the rest.
    """
    if nbytes is None:
        _predicated("cp.async.cg.shared.global [$0], [$1], 16;", [], [shared, source], where)
    else:
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
        _predicated(text, [], [shared, source, nbytes], where)


def start_cached_copy(shared: Int32, source: Int64, where: Where = None, size: int = 16) -> None:
    """As `start_copy`, through the L1 cache: for memory that many threads read, whose lines of L2
    every SM would otherwise queue for. Only this way can the `size` be 4 or 8 bytes."""
    _predicated(f"cp.async.ca.shared.global [$0], [$1], {size};", [], [shared, source], where)


def start_word_copy(
    shared: Int32,
    source: Int64,
    where: Where = None,
    nbytes: Int32 | None = None,
    fetches_line: bool = False,
) -> None:
    """As `start_copy`, for 4 bytes. If it `fetches_line`, the rest of its 128 bytes go to L2."""
    opcode = "cp.async.ca.shared.global" + ".L2::128B" * fetches_line
    if nbytes is None:
        _predicated(f"{opcode} [$0], [$1], 4;", [], [shared, source], where)
    else:
        _predicated(f"{opcode} [$0], [$1], 4, $2;", [], [shared, source, nbytes], where)


def await_copies() -> None:
    """Wait for this thread's copies. Other threads see them after a barrier."""
    emit("cp.async.wait_all;", [])


def end_batch() -> None:
    """The copies that this thread has started since the last call are one batch."""
    emit("cp.async.commit_group;", [])


def await_batches(but: int) -> None:
    """Wait for this thread's batches of copies, except for the latest `but`."""
    emit(f"cp.async.wait_group {but};", [])


def _load(space: str, address: Pointer, nbytes: int, where: Where, fill: Word) -> Words:
    count = max(nbytes // 4, 1)
    text = f"ld.{space}.{_TYPES[nbytes]} {_registers(0, count)}, [${count}];"
    return _predicated(text, [fill] * count, [address], where)


def _store(space: str, address: Pointer, words: Sequence[Word], where: Where, nbytes: int) -> None:
    text = f"st.{space}.{_TYPES[nbytes or 4 * len(words)]} [$0], {_registers(1, len(words))};"
    _predicated(text, [], [address, *words], where)


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


def _predicated(
    text: str, fills: list[Word], operands: list[Pointer | Word], where: Where
) -> Words:
    results = [Uint32] * len(fills)
    if where is None:
        return emit(text, results, *operands)
    guard = f"@${len(fills) + len(operands)} "
    return emit(guard + text, results, *operands, Boolean(where), *fills, updates=bool(fills))
