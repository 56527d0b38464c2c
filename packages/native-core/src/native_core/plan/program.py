"""A plan, fitted to one call's tensors and checked against what the op may do to them.

Tensors are named by *slot*: first the call's own, in order, and then the buffers. Sizes may be
traced. `runtime/execute.py` runs a program in Python, and `gate/program.h` in the gate.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from native_core.base.dtypes import ITEMSIZE
from native_core.plan.outputs import Way
from native_core.plan.tape import pin_all
from native_core.plan.types import Allocate, Copy, Launch, Output, Part, Plan, Scratch, View, Zero


class Slot(NamedTuple):
    """Takes the place of each `View`, `Output` and `Scratch`."""

    number: int


class Resize(NamedTuple):
    target: Slot
    to: Allocate


class InvalidPlan(ValueError):
    pass


class Program:
    """For a call with so many `tensors`, of which it writes those in `ways`.

    `returned` has, for each result of the op, the slot of the argument that it is, or None.
    """

    def __init__(
        self, plan: Plan, tensors: int, returned: Sequence[int | None], ways: Mapping[int, Way]
    ) -> None:
        self.kernel, self.written = plan.kernel, list(ways)
        self.buffers: list[Allocate | Part] = []
        self.steps: list[Any] = []
        #: Once this step has changed an input, aten can no longer take the call.
        self.first_update: int | None = None
        self._plan, self._tensors, self._ways = plan, tensors, ways
        self._last_steps: list[Resize | Copy] = []

        pairs = list(zip(plan.outputs, returned, strict=True))
        self._outputs = [self._destination(*pair) for pair in pairs]
        #: A slot for each of the op's results, or None for an absent one.
        self.results = [
            self._outputs[n] if slot is None else slot for n, slot in enumerate(returned)
        ]
        #: The inputs that kernels read as a `View`, and write as an `Output`.
        self._replaced = {slot for output, slot in pairs if type(output) is Allocate}
        self._first_scratch = tensors + len(self.buffers)
        for buffer in plan.scratch:
            self._add(self._checked(buffer) if type(buffer) is Part else buffer)
        for step in plan.launches:
            self.steps.append(self._step(step))
        self.steps += self._last_steps
        self.specs = [step.spec for step in self.steps if type(step) is Launch]

    def _add(self, buffer: Allocate | Part) -> int:
        self.buffers.append(buffer)
        return self._tensors + len(self.buffers) - 1

    def _destination(self, output: Allocate | View | None, target: int | None) -> int | None:
        """The slot that the kernels write."""
        if not isinstance(output, Allocate):
            if (output and output.slot) != target:
                kind = "a new tensor" if target is None else "the argument that the op returns"
                raise InvalidPlan(f"a result must be {kind}")
            return target
        if target is None:
            return self._add(output)
        way = self._ways[target]
        resize = [Resize(Slot(target), output)] if way.is_resized else []
        if not way.is_copied:
            self.steps += resize
            return target
        temporary = self._add(output)
        self._last_steps += [*resize, Copy(Slot(target), Slot(temporary))]  # type: ignore[arg-type]
        return temporary

    def _checked(self, part: Part) -> Part:
        whole = self.buffers[self._first_scratch - self._tensors + part.of.number]
        size, room = (prod(buffer.shape) * ITEMSIZE[buffer.dtype] for buffer in (part, whole))
        is_aligned = type(whole) is Allocate and part.offset % ITEMSIZE[part.dtype] == 0
        if not (is_aligned and 0 <= part.offset <= room - size):
            raise InvalidPlan("a part must lie inside an allocation, and be aligned for its dtype")
        return part._replace(of=self._resolve(part.of))

    def _step(self, step: Launch | Copy | Zero) -> Launch | Copy | Zero:
        if isinstance(step, Launch):
            for argument in step.arguments:
                is_view = type(argument) is View and argument.slot not in self._replaced
                if is_view or type(argument) is Output:
                    self._note_write(self._resolve(argument))
            # A spec is compiled in, so the gate must see that its numbers stay the same.
            return Launch(pin_all(step.spec), [*map(self._resolve, step.arguments)])
        target = self._resolve(step.target)
        if target.number < self._tensors and target.number not in self._ways:
            raise InvalidPlan("it writes to an argument that the op only reads")
        self._note_write(target)
        return Copy(target, self._resolve(step.source)) if type(step) is Copy else Zero(target)

    def _note_write(self, target: Any) -> None:
        way = self._ways.get(target.number) if target else None
        if way and way.is_input and self.first_update is None:
            self.first_update = len(self.steps)

    def _resolve(self, argument: Any) -> Any:
        """A `Slot` for a tensor, and 0 for an absent one."""
        kind = type(argument)
        if kind is Output:
            slot = self._outputs[argument.number]
            return 0 if slot is None else Slot(slot)
        if kind is Scratch and 0 <= argument.number < len(self._plan.scratch):
            return Slot(self._first_scratch + argument.number)
        if kind is View and 0 <= argument.slot < self._tensors:
            return Slot(argument.slot)
        if kind is Scratch or kind is View:
            raise InvalidPlan("it names a tensor that it does not have")
        return 0 if argument is None else argument
