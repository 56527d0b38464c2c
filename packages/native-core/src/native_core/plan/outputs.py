"""Where a plan's outputs go: the one policy for `out=`, in-place forms and other written arguments.

The kernels write a given tensor directly if it has the planned layout, or is empty and can be
resized to it, and shares no memory with another argument. Otherwise they write a temporary, which
is copied, if the op's table allows that. What aten would cast, warn of or refuse is left to aten.

The addresses here may be traced, in which case the gate repeats these tests on every call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from native_core.base.errors import Decline
from native_core.plan.integers import greatest, least
from native_core.plan.question import Question
from native_core.plan.tape import Number
from native_core.plan.types import Allocate, Plan, View, contiguous_strides


class Way(NamedTuple):
    """How a call writes one of its tensors."""

    is_input: bool
    is_resized: bool
    is_copied: bool
    """The kernels write a temporary, and any resize follows them."""


_OVERLAP = Decline("an output shares storage with another argument")


def place(
    plan: Plan,
    question: Question,
    written: Mapping[int, bool],
    may_copy: Callable[[], bool],
    must_copy: bool,
) -> dict[int, Way] | Decline:
    """`written` tells for each slot that the call writes whether it is an `out=` tensor.

    `may_copy` is asked only if it matters, since the asking leaves a guard.
    """
    wanted = {
        question.values[parameter].slot: output
        for parameter, output in zip(question.schema.returns, plan.outputs, strict=True)
        if parameter is not None and isinstance(output, Allocate)
    }
    # Each tensor as it will be when the kernels run.
    views, empty = list(question.views), set()
    for slot, new in wanted.items():
        if views[slot].dtype != new.dtype:
            return Decline("an output has another dtype")
        if views[slot].shape != tuple(new.shape):
            if views[slot].numel != 0 or not written[slot]:
                return Decline("an output has another shape")
            views[slot] = views[slot]._replace(shape=tuple(new.shape), strides=_strides(new))
            empty.add(slot)

    ways = {}
    for slot, is_out in written.items():
        target, output, is_input = views[slot], wanted.get(slot), not is_out
        fits = output is None or (not must_copy and _has_layout(target, output))
        if not (output and fits) and _is_expanded(target):
            return Decline("an output's elements share memory")
        for other in views:
            resizing = slot in empty or other.slot in empty
            if other is target or not _overlap(question, target, other, resizing):
                continue
            if other.slot in written:
                return _OVERLAP
            if plan.in_place and not resizing and _are_same(question, target, other):
                is_input = True
            elif output and may_copy():
                fits = False
            else:
                return _OVERLAP
        if output and is_input and not plan.in_place:
            fits = False
        if not (fits or may_copy()):
            return Decline("the kernels cannot write this output directly")
        ways[slot] = Way(is_input, slot in empty, not fits)
    return ways


def _strides(output: Allocate) -> tuple[int, ...]:
    return tuple(output.strides or contiguous_strides(output.shape))


def _has_layout(given: View, output: Allocate) -> bool:
    dims = zip(given.shape, given.strides, _strides(output), strict=True)
    same = all(stride == planned or size == 1 for size, stride, planned in dims)
    return same and given.align >= output.align


def _is_expanded(view: View) -> bool:
    dims = zip(view.shape, view.strides, strict=True)
    return any(stride == 0 and size > 1 for size, stride in dims)


def _bytes(question: Question, view: View) -> tuple[Number, Number]:
    """The address of its first element, and that after its last."""
    last = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    start = question.places[view.slot][0]
    return start, start + (last + 1) * question.tensors[view.slot].itemsize


def _overlap(question: Question, a: View, b: View, resizing: bool) -> bool:
    """By their first and last bytes, so tensors that interleave count as overlapping."""
    if resizing and question.places[a.slot][1] == question.places[b.slot][1]:  # it may move
        return True
    starts, ends = zip(_bytes(question, a), _bytes(question, b), strict=True)
    start = greatest(*starts)
    return start < least(*ends) and start != 0  # tensors with no memory yet are all at 0


def _are_same(question: Question, a: View, b: View) -> bool:
    return _bytes(question, a) == _bytes(question, b) and a[:2] == b[:2]
