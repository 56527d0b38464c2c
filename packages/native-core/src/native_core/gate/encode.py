"""A recording as the 64-bit words that `gate.cpp` reads. A list starts with its length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from native_core.plan.program import (
    Assign,
    Buffer,
    InvalidProgram,
    Invoke,
    Kernel,
    Pointer,
    Program,
)
from native_core.plan.tape import Tape, Traced, bits

# `program.h` has the same lists.
_INTEGER, _REAL, _INTEGER_REGISTER, _REAL_REGISTER, _POINTER, _STREAM, _TABLE = range(7)
_INVOKE, _RESIZE, _ASSIGN = range(3)
_ABSENT = -1


def encode_tape(tape: Tape) -> list[int]:
    return [len(tape.inputs), *tape.inputs, len(tape.steps) // 4, *tape.steps]


class ProgramEncoder:
    def __init__(self, tape: Tape, number_of_dtype: Callable[[str], int]) -> None:
        self._tape, self._number_of_dtype = tape, number_of_dtype
        self.words: list[int] = []

    def program(
        self, program: Program, written: Sequence[int], kernels: Sequence[Kernel]
    ) -> list[int]:
        words = self.words
        words += (len(written), *written, len(program.buffers))
        for buffer in program.buffers:
            self._buffer(buffer)
        words.append(len(program.steps))
        for step in program.steps:
            if isinstance(step, Invoke):
                self._invoke(step, kernels[step.kernel])
            elif isinstance(step, Assign):
                words += (_ASSIGN, *step)
            else:
                words += (_RESIZE, step.slot)
                self._buffer(step.to)
        words.append(len(program.results))
        words += [_ABSENT if slot is None else slot for slot in program.results]
        return words

    def _buffer(self, buffer: Buffer) -> None:
        if (dtype := self._number_of_dtype(buffer.dtype)) < 0:
            raise InvalidProgram(f"the gate does not know the dtype {buffer.dtype}")
        self.words.append(dtype)
        self._sources(buffer.shape)
        self._sources(buffer.strides or ())

    def _invoke(self, step: Invoke, kernel: Kernel) -> None:
        self.words += (_INVOKE, kernel.address, kernel.stream, step.overwrites)
        self._sources(self._sources(step.arguments))

    def _sources(self, items: Sequence[Any]) -> list[Any]:
        """Returns the items of the lists among `items`, which lie in one table."""
        words, table = self.words, list[Any]()
        words.append(len(items))
        for item in items:
            if type(item) is Traced:
                if item.tape is self._tape:
                    real = type(item.value) is float
                    words += (_REAL_REGISTER if real else _INTEGER_REGISTER, item.register)
                    continue
                item = item.value  # a cache kept it, under a key that is pinned
            if isinstance(item, int):
                words += (_INTEGER, item)
            elif isinstance(item, float):
                words += (_REAL, bits(item))
            elif isinstance(item, Pointer):
                words += (_STREAM, 0) if item.slot is None else (_POINTER, item.slot)
            elif isinstance(item, list):
                words += (_TABLE, len(table))
                table += item
            else:
                raise InvalidProgram(f"a kernel cannot take {item!r}")
        return table
