"""Where a plan's outputs go: the one policy for `out=` and in-place forms.

The kernels write a given tensor directly if it has the planned layout, or is empty and can be
resized to it, and shares no memory with another argument. Otherwise they write a temporary, which
is copied, if the op's table allows that. What aten would cast, warn of or refuse is left to aten.

The addresses here may be traced, in which case the gate repeats these tests on every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from math import prod

from native_core.base.errors import Decline
from native_core.plan.integers import greatest, least
from native_core.plan.program import written_slots
from native_core.plan.question import Operand, Question
from native_core.plan.tape import Number
from native_core.plan.types import Allocate, Plan, contiguous_strides


class Way(Enum):
    DIRECT = "the kernels write the given tensor"
    IN_PLACE = "the same, and it is an input too"
    RESIZED = "the same, once it is resized"
    COPIED = "they write a temporary"
    RESIZED_AND_COPIED = "the same, and the given tensor is resized after they have run"


#: For each tensor that the call writes, by slot.
Placement = tuple[tuple[int, Way], ...]

_OVERLAP = Decline("an output shares storage with another argument")


def place(
    plan: Plan, question: Question, may_copy: Callable[[], bool], must_copy: bool = False
) -> Placement | Decline:
    """`may_copy` is asked only if it matters, since the asking leaves a guard."""
    wanted = {
        question.values[parameter].slot: output
        for parameter, output in zip(question.schema.returns, plan.outputs, strict=True)
        if parameter is not None and isinstance(output, Allocate)
    }
    # Each tensor as it will be when the kernels run.
    operands, empty, written = list(question.operands), set(), written_slots(question)
    for slot, new in wanted.items():
        given = operands[slot]
        if given.dtype != new.dtype:
            return Decline("an output has another dtype")
        if given.shape != tuple(new.shape):
            if prod(given.shape) != 0 or not _is_out(question, slot):
                return Decline("an output has another shape")
            operands[slot] = given._replace(shape=tuple(new.shape), strides=_strides(new))
            empty.add(slot)

    returned = [question.values[p].slot for p in question.schema.returns if p is not None]
    ways = []
    for slot in written:
        target, output = operands[slot], wanted.get(slot)
        fits = output is None or (not must_copy and _has_layout(target, output))
        if not (output and fits) and _is_expanded(target):
            return Decline("an output's elements share memory")
        is_input = slot in returned and not _is_out(question, slot)
        for other in operands:
            resizing = slot in empty or other.slot in empty
            if other is target or not _overlap(target, other, resizing):
                continue
            if other.slot in written:
                return _OVERLAP
            if plan.in_place and not resizing and _are_same(target, other):
                is_input = True
            elif output and may_copy():
                fits = False
            else:
                return _OVERLAP
        if output and is_input and not plan.in_place:
            fits = False
        if fits:
            way = Way.RESIZED if slot in empty else Way.IN_PLACE if is_input else Way.DIRECT
        elif may_copy():
            way = Way.RESIZED_AND_COPIED if slot in empty else Way.COPIED
        else:
            return Decline("the kernels cannot write this output directly")
        ways.append((slot, way))
    return tuple(ways)


def _is_out(question: Question, slot: int) -> bool:
    pairs = zip(question.schema.parameters, question.values, strict=True)
    return any(parameter.is_out and value.slot == slot for parameter, value in pairs)


def _strides(output: Allocate) -> tuple[int, ...]:
    return tuple(output.strides or contiguous_strides(output.shape))


def _has_layout(given: Operand, output: Allocate) -> bool:
    dims = zip(given.shape, given.strides, _strides(output), strict=True)
    same = all(stride == planned or size == 1 for size, stride, planned in dims)
    return same and given.address % output.align == 0


def _is_expanded(tensor: Operand) -> bool:
    dims = zip(tensor.shape, tensor.strides, strict=True)
    return any(stride == 0 and size > 1 for size, stride in dims)


def _end(address: Number, shape: Sequence[Number], strides: Sequence[Number], size: int) -> Number:
    last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return address + (last + 1) * size


def _overlap(a: Operand, b: Operand, resizing: bool) -> bool:
    """By their first and last bytes, so tensors that interleave count as overlapping."""
    if resizing and a.storage == b.storage:  # which may move
        return True
    ends = (_end(t.address, t.shape, t.strides, t.itemsize) for t in (a, b))
    start = greatest(a.address, b.address)
    return start < least(*ends) and start != 0  # tensors with no memory yet are all at 0


def _are_same(a: Operand, b: Operand) -> bool:
    return (a.address, a.itemsize, a.shape, a.strides) == (
        b.address,
        b.itemsize,
        b.shape,
        b.strides,
    )
