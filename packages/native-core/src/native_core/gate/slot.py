"""The gate of one dispatcher slot: the Python end of `gate.cpp`."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import CDLL, addressof, c_uint64
from functools import cache, partial
from typing import Any

from native_core.base.dtypes import FLOATS
from native_core.base.settings import settings
from native_core.base.target import Target
from native_core.gate.encode import Encoder
from native_core.plan.op import Op
from native_core.plan.program import Program
from native_core.plan.question import Question
from native_core.plan.tape import Tape
from native_core.torch_private.dispatcher import address_of_kernel
from native_core.torch_private.schema import schema_of

_DECLINE, _REPLAY, _ASK_ROUTER = range(3)  # `memo.h` has the same list


class Gate:
    """It declines to `previous`, or else to the kernel that the slot has when it is created."""

    def __init__(
        self, code: CDLL, target: Target, composite: bool, long_lists: bool, previous: object = None
    ) -> None:
        self._code, self.schema = code, schema_of(target.qualified, long_lists)
        sizes = sum(p.may_vary << position for position, p in enumerate(self.schema.parameters))
        name, _, overload = target.qualified.encode().partition(b".")
        key, kernel = target.key.encode(), previous and address_of_kernel(previous)
        self._handle = code.gate_create(name, overload, key, composite, long_lists, sizes, kernel)
        self._screen: tuple[Sequence[Op], bool, c_uint64] | None = None
        #: How many kernels it has in the slot.
        self.layers = 1
        settings.observers.append(self._follow_settings)

    def install(self, router: str) -> None:
        """Enter the slot. `router` names the op whose kernel gets the calls that have no answer."""
        self._code.gate_install(self._handle, router.encode())

    def remove(self) -> None:
        settings.observers.remove(self._follow_settings)
        self._code.gate_remove(self._handle)

    @contextmanager
    def bypassed(self, sham: bool = False) -> Iterator[None]:
        """Calls go straight to the kernel that we replaced. Not safe while other threads call."""
        if not self._code.gate_cover(self._handle, sham):
            raise RuntimeError("this torch does not hand out the kernel that we replaced")
        self.layers = 2
        try:
            yield
        finally:
            self._code.gate_uncover(self._handle)
            self.layers = 1

    def screen(self, ops: Sequence[Op], is_on: bool, counter: c_uint64) -> None:
        """Stop the calls that all of `ops` would. Unless the op `is_on`, no call passes."""
        self._screen = ops, is_on, counter
        self._follow_settings()

    def _follow_settings(self) -> None:
        if not self._screen:
            return
        ops, is_on, counter = self._screen
        sizes = [min(op.screens_below for op in ops)]
        sizes.append(min(op.follows_from or op.screens_below for op in ops))
        dtypes = {*FLOATS, *(dtype for op in ops for dtype in op.dtypes or ())}
        self._code.gate_screen(
            self._handle,
            addressof(counter),
            *(min(size, 1) if settings.force else size for size in sizes),
            sum(1 << _number_of_dtype(self._code, dtype) for dtype in dtypes),
            all(op.screens_downcasts for op in ops) and not settings.force,
            all(op.takes_numbers for op in ops),
            is_on,
        )

    def question(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Question | None:
        """The call being routed, on a new tape. None if the gate would not keep its answer."""
        if not self._code.gate_is_asking(self._handle):
            return None
        return Question(self.schema, self.schema.bind(args, kwargs), Tape())

    def decline_below(self, elements: int, counter: c_uint64) -> None:
        """Decline every call whose first argument has fewer elements."""
        self._code.gate_decline_below(self._handle, addressof(counter), elements)

    def remember_decline(self, question: Question, counter: c_uint64) -> None:
        self._remember(question, _DECLINE, [counter])

    def remember_to_ask(self, question: Question) -> None:
        """Such calls need Python, which then need not record them."""
        self._remember(question, _ASK_ROUTER, [])

    def remember_program(
        self, question: Question, program: Program, kernels: Sequence[Any], counter: c_uint64
    ) -> None:
        """`kernels` has a `Kernel` for each launch. It raises if an argument is no 64-bit word."""
        assert question.tape
        encoder = Encoder(question.tape, partial(_number_of_dtype, self._code))
        words = [*encoder.program(program, ((k.address, k.stream) for k in kernels))]
        self._remember(question, _REPLAY, [counter, *(kernel.hits for kernel in kernels)], words)

    def _remember(
        self, question: Question, kind: int, counters: list[c_uint64], program: Sequence[int] = ()
    ) -> None:
        tape = question.tape
        assert tape
        recording = len(tape.inputs), *tape.inputs, len(tape.steps) // 4, *tape.steps
        words = array("q", [*recording, kind, len(counters), *map(addressof, counters), *program])
        self._code.gate_remember(self._handle, words.tobytes(), len(words))


@cache
def _number_of_dtype(code: CDLL, name: str) -> int:
    number: int = code.gate_dtype(name.encode())
    if number < 0:
        raise ValueError(f"the gate does not know the dtype {name}")
    return number
