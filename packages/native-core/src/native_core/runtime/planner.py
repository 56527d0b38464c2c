"""One overload of an op on one backend, as the router sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from math import prod
from pkgutil import resolve_name
from typing import Any

import torch

from native_core.base.dtypes import type_name
from native_core.base.errors import Decline
from native_core.base.interrupts import reraise_interrupt
from native_core.base.settings import settings
from native_core.plan.lists import TensorList
from native_core.plan.op import Op
from native_core.plan.outputs import place
from native_core.plan.program import InvalidPlan, Program
from native_core.plan.question import Question
from native_core.plan.types import ALIGNMENT, Allocate, Body, Context, Plan, View
from native_core.runtime import compiling
from native_core.runtime.backend import Backend
from native_core.runtime.execute import execute
from native_core.runtime.kernels import Kernel
from native_core.torch_private import composites
from native_core.torch_private.modes import needs_gradient
from native_core.torch_private.schema import schema_of, tensors_among
from native_core.torch_private.tensors import address, storage_id

Answer = Program | Body | Decline

# Without the gate, a growing sequence makes a new plan for every length.
_REMEMBERED_PLANS = 4096

_DERIVATIVE = Decline("it needs a derivative, which only the ops that it is made of have")
_AUTOCAST = Decline("autocast applies to the ops that it is made of")


class Planner:
    def __init__(
        self, op: Op, symbol: str, backend: Backend, in_invariant_mode: Callable[[], bool]
    ) -> None:
        self.op, self.backend, self._in_invariant_mode = op, backend, in_invariant_mode
        self.schema = schema_of(f"{op.library}::{symbol}", op.long_lists)
        if unknown := set(op.writes) - {parameter.name for parameter in self.schema.parameters}:
            raise InvalidPlan(f"it cannot write `{unknown.pop()}`, which is no argument of it")
        if not self.schema.returns_tensors:
            raise InvalidPlan("the op returns a view, a list or a number")
        self.is_functional = self.schema.is_functional and not op.writes
        self._too_small = Decline("too small to gain", below=op.smallest)
        self._remembered: dict[Hashable, Answer] = {}

    def plan(self, /, *args: Any, **kwargs: Any) -> Answer:
        """For a call that the gate is not recording."""
        if self._is_small(args[0]):
            return self._too_small
        given = self.schema.bind(args, kwargs)
        at = self._context(self.schema.slots(given))
        if self.op.long_lists:  # a key would cost as much as the plan
            return self._answer(at, Question(self.schema, given))
        key = at, *map(self._key, given)
        if (answer := self._remembered.get(key)) is None:
            if len(self._remembered) >= _REMEMBERED_PLANS:
                self._remembered.clear()
            answer = self._remembered[key] = self._answer(at, Question(self.schema, given))
        return answer

    def trace(self, question: Question) -> Answer:
        """As `plan`, and all that the answer rests on is left on the question's tape."""
        if self._is_small(question.values[0]):
            return self._too_small
        return self._answer(self._context(question.tensors), question)

    def preview(
        self, device: Any, args: tuple[Any, ...], kwargs: dict[str, Any], force: bool
    ) -> Plan | Body | Decline:
        """The plan for a device that need not be here. The tensors may be on the meta device."""
        if not force and self._is_small(args[0]):
            return self._too_small
        question = Question(self.schema, self.schema.bind(args, kwargs))
        at = self._context_on(device, force)
        return self._unsuited(question.tensors) or self._call_plan(at, question)

    def plan_to_keep(
        self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Plan | None:
        """If we would take this call of meta tensors on a device, and its op would keep it."""
        if isinstance(device := self.backend.describe(index), Decline):
            return None
        if not isinstance(plan := self.preview(device, args, kwargs, False), Plan):
            return None
        rule, at = resolve_name(self.op.keeps[self.backend.name]), self._context_on(device, False)
        question = Question(self.schema, self.schema.bind(args, kwargs))
        return plan if self._call(partial(rule, at), question.values) else None

    def run(self, answer: Program | Body, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(answer, Body):
            return self._call(answer.function, self.schema.bind(args, kwargs), with_out=True)
        given = self.schema.bind(args, kwargs)
        tensors, lists = self.schema.slots(given), self.schema.long_lists(given)
        with compiling.no_background() if self._is_invariant else nullcontext():
            result = execute(answer, self.backend.kernels(), tensors, lists)
        return list(result[:, 0].unbind()) if self.schema.returns_list else result

    def kernels_for_gate(self, program: Program, index: int) -> list[Kernel] | None:
        """Those that `run` has just launched on a device, or None if only Python can."""
        memo = self.backend.kernels()
        found = [memo.peek(spec, memo.place_of(index)) for spec in program.specs]
        kernels = [kernel for kernel in found if kernel and kernel.address]
        return kernels if len(kernels) == len(found) else None

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        resolve_name(str(self.op.check))(*args, **kwargs)

    def traceable(self, /, *args: Any, **kwargs: Any) -> bool:
        x = tensors_among(args)[0]
        if self.op.is_only_for_gate or self.op.writes or self._unsupported(x):
            return False
        return isinstance(x.numel(), torch.SymInt) or not self._is_small(args[0])  # it may grow

    @property
    def _is_invariant(self) -> bool:
        return self.op.invariant and self._in_invariant_mode()

    def _unsupported(self, x: torch.Tensor) -> Decline | None:
        if self.op.dtypes is None or type_name(x.dtype) in self.op.dtypes:
            return None
        return Decline(f"{type_name(x.dtype)} is not supported")

    def _unsuited(self, tensors: Sequence[torch.Tensor]) -> Decline | None:
        if any(other.device != tensors[0].device for other in tensors[1:]):
            return Decline("the tensors are on different devices")
        return self._unsupported(tensors[0])

    def _is_small(self, first: Any) -> bool:
        if not self.op.smallest or settings.force or self._is_invariant:
            return False
        return isinstance(first, View | torch.Tensor) and prod(first.shape) < self.op.smallest

    def _context(self, tensors: Sequence[torch.Tensor]) -> Context | Decline:
        """Besides the switches and settings, it may read only what `gate/arguments.h` reads."""
        if reason := self._unsuited(tensors):
            return reason
        if isinstance(device := self.backend.describe(tensors[0].get_device()), Decline):
            return device
        at = self._context_on(device, settings.force)
        if not self.op.composite:
            return at
        gradient, autocast = needs_gradient(tuple(tensors), {}), composites.autocast_is_on()
        if composites.has_tangent(tensors) or (gradient and not self.op.has_body):
            return _DERIVATIVE
        if autocast and not self.op.has_body:
            return _AUTOCAST
        return at._replace(needs_gradient=gradient, autocast=autocast)

    def _context_on(self, device: Any, force: bool) -> Context:
        dtype, invariant = type_name(torch.get_default_dtype()), self._is_invariant
        deterministic = torch.are_deterministic_algorithms_enabled()
        return Context(self.op.name, device, force or invariant, dtype, invariant, deterministic)

    def _key(self, value: Any) -> Any:
        """All of an argument that the answer can rest on."""
        if type(value) is int or value is None:
            return value
        if isinstance(value, torch.Tensor):
            start = address(value)
            where = start % ALIGNMENT if self.is_functional else (start, storage_id(value))
            return value.shape, value.stride(), value.dtype, value.device, where
        if type(value) is list:
            return tuple(map(self._key, value))
        # 1, 1.0 and True are equal keys, and so are 0.0 and -0.0.
        return (type(value), repr(value)) if isinstance(value, float | bool) else value

    def _answer(self, at: Context | Decline, question: Question) -> Answer:
        if isinstance(at, Decline):
            return at
        try:
            plan = self._call_plan(at, question)
        except Exception as error:  # traced numbers may be the cause, as in a call to NumPy
            reraise_interrupt(error)
            if not question.tape:
                raise
            plan = self._call_plan(at, question.pinned())
        if isinstance(plan, Decline):
            return plan._replace(below=0)  # only the table may speak for other calls
        if isinstance(plan, Body):
            return plan
        if at.needs_gradient or at.autocast:
            return _DERIVATIVE if at.needs_gradient else _AUTOCAST
        return self._program(plan, question, at.force)

    def _call_plan(self, at: Context, question: Question) -> Plan | Body | Decline:
        if any(view.align < question.tensors[view.slot].itemsize for view in question.views):
            return Decline("the elements are misaligned")
        plan: Plan | Body | Decline = self._call(partial(self._function, at), question.values)
        return plan

    @cached_property
    def _function(self) -> Any:
        return resolve_name(self.op.plan[self.backend.name])

    def _call(self, function: Any, values: Sequence[Any], with_out: bool = False) -> Any:
        pairs = zip(self.schema.parameters, values, strict=True)
        given = [(p, value) for p, value in pairs if with_out or not p.is_out]
        kwargs = {p.name: value for p, value in given if p.is_keyword}
        return function(*[value for p, value in given if not p.is_keyword], **kwargs)

    def _program(self, plan: Plan, question: Question, force: bool) -> Program | Decline:
        new = [output for output in plan.outputs if isinstance(output, Allocate)]
        if any(size < 0 for output in new for size in output.shape):
            return Decline("an output's size is negative")

        def may_copy() -> bool:
            least = 0 if self.op.composite or self._is_invariant else self.op.copies_from
            shapes = question.views[0].shape, *(output.shape for output in new)
            return least is not None and (force or any(prod(shape) >= least for shape in shapes))

        declared = () if plan.read_only else self.op.writes
        written = {
            view.slot: parameter.is_out
            for parameter, value in zip(self.schema.parameters, question.values, strict=True)
            if parameter.is_written or parameter.name in declared
            for view in (value if type(value) in (tuple, TensorList) else (value,))
            if type(view) is View
        }
        # Nothing above a composite bumps the version of an `out=` tensor, but a copy does.
        ways = place(plan, question, written, may_copy, must_copy=self.op.composite)
        if isinstance(ways, Decline):
            return ways
        returned = [None if p is None else question.values[p].slot for p in self.schema.returns]
        return Program(plan, len(question.tensors), returned, ways)
