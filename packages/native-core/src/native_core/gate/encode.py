"""A program as the 64-bit words that `program.h` reads. A list starts with its length."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from native_core.base.dtypes import ITEMSIZE
from native_core.plan.lists import Addresses
from native_core.plan.program import Program, Resize, Slot
from native_core.plan.tape import Tape, Traced, bits
from native_core.plan.types import Allocate, Copy, Launch, Part, Zero

# `program.h` has the same lists.
_INTEGER, _REAL, _INTEGER_REGISTER, _REAL_REGISTER, _POINTER, _TABLE, _ADDRESSES = range(7)
_STEPS = Launch, Resize, Copy, Zero
_ABSENT = -1


class Encoder:
    """It may add steps to the tape."""

    def __init__(self, tape: Tape, number_of_dtype: Callable[[str], int]) -> None:
        self._tape, self._number_of_dtype = tape, number_of_dtype

    def program(self, program: Program, entries: Iterator[tuple[int, int]]) -> Iterable[int]:
        """`entries` has each launch's `Kernel.address` and `Kernel.stream`."""
        yield from (len(program.written), *program.written, len(program.buffers))
        for buffer in program.buffers:
            yield from self._buffer(buffer)
        yield len(program.steps) if program.first_update is None else program.first_update
        yield len(program.steps)
        for step in program.steps:
            yield _STEPS.index(type(step))
            if type(step) is Launch:
                table: list[Any] = []
                yield from (*next(entries), *self._sources(step.arguments, table))
                yield from self._sources(table, [])
            elif type(step) is Resize:
                yield from (step.target.number, *self._buffer(step.to))
            else:
                yield from (slot.number for slot in step)
        yield len(program.results)
        yield from (_ABSENT if slot is None else slot for slot in program.results)

    def _buffer(self, buffer: Allocate | Part) -> Iterable[int]:
        yield from (self._number_of_dtype(buffer.dtype), *self._sources(buffer.shape, []))
        if isinstance(buffer, Part):
            offset = buffer.offset // ITEMSIZE[buffer.dtype]
            yield from (0, *self._sources([buffer.of, offset], []))
        else:
            yield from (*self._sources(buffer.strides or (), []), 0)

    def _sources(self, items: Sequence[Any], table: list[Any]) -> Iterable[int]:
        """The items of the lists among `items` are added to `table`."""
        yield len(items)
        for item in items:
            if type(item) is Traced:
                if item.tape is self._tape:
                    real = type(item.value) is float
                    yield from (_REAL_REGISTER if real else _INTEGER_REGISTER, item.register)
                    continue
                item = item.value  # a cache kept it, under a key that is pinned
            if isinstance(item, int):
                yield from (_INTEGER, item)
            elif isinstance(item, float):
                yield from (_REAL, bits(item))
            elif isinstance(item, Slot):
                yield from (_POINTER, item.number)
            elif isinstance(item, Addresses):
                yield from (_ADDRESSES, 0)
            elif isinstance(item, list):
                yield from (_TABLE, len(table))
                table += item
            else:
                raise TypeError(f"a kernel cannot take {item!r}")
