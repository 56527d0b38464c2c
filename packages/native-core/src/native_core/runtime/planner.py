"""One overload of an op on one backend, as the router sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from math import prod
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from native_core.base.dtypes import type_name
from native_core.base.errors import Decline
from native_core.base.interrupts import reraise_interrupt
from native_core.base.settings import settings
from native_core.plan.integers import gcd
from native_core.plan.op import Op
from native_core.plan.outputs import Placement, place
from native_core.plan.program import Invoke, Kernel, Pointer, Program, validate
from native_core.plan.question import Operand, Question
from native_core.plan.tape import plain
from native_core.plan.types import ALIGNMENT, Context, Plan, View
from native_core.runtime import compiling
from native_core.runtime.backend import Backend
from native_core.runtime.execute import Execution
from native_core.torch_private.composites import needs_derivative
from native_core.torch_private.schema import schema_of, tensors_among
from native_core.torch_private.tensors import address

# Without the gate, a growing sequence makes a new plan for every length.
_REMEMBERED_PLANS = 4096

_DERIVATIVE = Decline("it needs a derivative, which only the ops that it is made of have")


class Accepted(NamedTuple):
    kernel: str
    execution: Execution
    tensors: Sequence[torch.Tensor]


class Planner:
    def __init__(
        self, op: Op, symbol: str, backend: Backend, in_invariant_mode: Callable[[], bool]
    ) -> None:
        self.op, self.backend, self._in_invariant_mode = op, backend, in_invariant_mode
        self.schema = schema_of(f"{op.library}::{symbol}")
        self._inputs = [p for p in self.schema.parameters if not p.is_out]
        self._too_small = Decline("too small to gain", below=op.smallest)
        self._remembered: dict[Hashable, tuple[Plan | Decline, dict[Placement, Execution]]] = {}

    # The override.

    def plan(self, /, *args: Any, **kwargs: Any) -> Accepted | Decline:
        if self._is_small(args):
            return self._too_small
        values = self.schema.bind(args, kwargs)
        if self.op.composite and needs_derivative(tensors_among(values)):
            return _DERIVATIVE
        key = settings.force, self._is_invariant, torch.get_default_dtype(), *map(_key, values)
        plan, executions = self._remembered.get(key) or self._remember(key, values)
        if self.schema.is_functional and isinstance(plan, Plan) and executions:
            return Accepted(plan.kernel, executions[()], tensors_among(values))
        return self._accept(Question(self.schema, values), plan, executions)

    def run(self, accepted: Accepted, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_invariant:
            with compiling.patient():
                return accepted.execution.run(self.backend.kernels(), accepted.tensors)
        return accepted.execution.run(self.backend.kernels(), accepted.tensors)

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        resolve_name(str(self.op.check))(*args, **kwargs)

    def traceable(self, /, *args: Any, **kwargs: Any) -> bool:
        x = tensors_among(args)[0]
        if self.op.screens_below:  # even where a user's own override has put the op in the table
            return False
        if self.op.dtypes is not None and type_name(x.dtype) not in self.op.dtypes:
            return False
        return isinstance(x.numel(), torch.SymInt) or not self._is_small(args)  # it may grow

    # Recording, for the gate.

    def trace(self, question: Question) -> Accepted | Decline:
        """As `plan`, and all that the answer rests on is left on the question's tape."""
        if self.op.smallest and type(first := question.values[0]) is Operand:
            if not self._is_forced and prod(first.shape) < self.op.smallest:
                return self._too_small
        if self.op.composite and needs_derivative(question.tensors):
            return _DERIVATIVE  # which the gate tells apart
        at = self._context(question)
        if isinstance(at, Decline):
            return at
        values = self._values(question)
        try:
            plan = self.call_plan(at, values)
        except Exception as error:  # traced numbers may be the cause, as in a call to NumPy
            reraise_interrupt(error)
            question.pin()
            plan = self.call_plan(at, _untraced(values))
        return self._accept(question, plan, {})

    def record(self, accepted: Accepted) -> tuple[Program, list[Kernel]] | None:
        """A program that does what `run` has just done, or None if only Python can."""
        memo, program = self.backend.kernels(), accepted.execution.program
        where = memo.place_of(accepted.tensors[0].get_device())
        found = (memo.peek(spec, where) for spec in accepted.execution.specs)
        kernels = [kernel for kernel in found if kernel and kernel.address]
        if len(kernels) < len(accepted.execution.specs):
            return None
        steps = [
            step._replace(arguments=[*step.arguments, Pointer(None)])
            if isinstance(step, Invoke)
            else step
            for step in program.steps
        ]
        return program._replace(steps=steps), kernels

    # Planning.

    def preview(
        self, device: Any, args: tuple[Any, ...], kwargs: dict[str, Any], force: bool = False
    ) -> Plan | Decline:
        """The plan for a device that need not be here. The tensors may be on the meta device."""
        if self._is_small(args, force):
            return self._too_small
        question = Question(self.schema, self.schema.bind(args, kwargs))
        at = self.context(device, force)
        return self._unfit(question) or self.call_plan(at, self._values(question))

    def call_plan(self, at: Context, values: tuple[Any, ...]) -> Plan | Decline:
        pairs = list(zip(self._inputs, values, strict=True))
        args = [value for parameter, value in pairs if not parameter.is_keyword]
        kwargs = {parameter.name: value for parameter, value in pairs if parameter.is_keyword}
        return self._function(at, *args, **kwargs)

    def context(self, device: Any, force: bool) -> Context:
        dtype, invariant = type_name(torch.get_default_dtype()), self._is_invariant
        return Context(self.op.name, device, force or invariant, dtype, invariant)

    @property
    def _is_invariant(self) -> bool:
        return self.op.invariant and self._in_invariant_mode()

    @property
    def _is_forced(self) -> bool:
        return settings.force or self._is_invariant

    @cached_property
    def _function(self) -> Callable[..., Plan | Decline]:
        function: Callable[..., Plan | Decline] = resolve_name(self.op.plan[self.backend.name])
        return function

    def _remember(
        self, key: Hashable, values: list[Any]
    ) -> tuple[Plan | Decline, dict[Placement, Execution]]:
        question = Question(self.schema, values)
        at = self._context(question)
        plan = at if isinstance(at, Decline) else self.call_plan(at, self._values(question))
        if len(self._remembered) >= _REMEMBERED_PLANS:
            self._remembered.clear()
        return self._remembered.setdefault(key, (plan, {}))

    def _is_small(self, args: tuple[Any, ...], force: bool = False) -> bool:
        x = args[0]
        small = isinstance(x, torch.Tensor) and x.numel() < self.op.smallest
        return small and not (force or self._is_forced)

    def _context(self, question: Question) -> Context | Decline:
        first, *others = question.tensors
        if any(other.device != first.device for other in others):
            return Decline("the tensors are on different devices")
        if unfit := self._unfit(question):
            return unfit
        device = self.backend.describe(first.get_device())
        if isinstance(device, Decline):
            return device
        return self.context(device, settings.force)

    def _unfit(self, question: Question) -> Decline | None:
        dtype = question.operands[0].dtype
        if self.op.dtypes is not None and dtype not in self.op.dtypes:
            return Decline(f"{dtype} is not supported")
        if any(operand.address % operand.itemsize for operand in question.operands):
            return Decline("the elements are misaligned")
        return None

    def _values(self, question: Question) -> tuple[Any, ...]:
        pairs = zip(self.schema.parameters, question.values, strict=True)
        return tuple([_for_plan(value) for parameter, value in pairs if not parameter.is_out])

    def _may_copy(self, question: Question) -> bool:
        least = 0 if self.op.composite or self._is_invariant else self.op.copies_from
        return least is not None and (settings.force or prod(question.operands[0].shape) >= least)

    def _accept(
        self, question: Question, plan: Plan | Decline, executions: dict[Placement, Execution]
    ) -> Accepted | Decline:
        if isinstance(plan, Decline):
            return plan._replace(below=0)  # only the table may speak for other calls
        placement: Placement | Decline = ()
        if not self.schema.is_functional:
            # Nothing above a composite bumps the version of an `out=` tensor, but a copy does.
            may_copy = partial(self._may_copy, question)
            placement = place(plan, question, may_copy, must_copy=self.op.composite)
        if isinstance(placement, Decline):
            return placement
        execution = executions.get(placement)
        if execution is None:
            targets = [None if p is None else question.values[p].slot for p in self.schema.returns]
            execution = Execution(plan, len(question.tensors), targets, placement)
            validate(execution.program, question)
            executions[placement] = execution
        return Accepted(plan.kernel, execution, question.tensors)


def _key(value: Any) -> Any:
    """All of an argument that a plan can see."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, address(value) % ALIGNMENT
    if type(value) is list:
        return tuple(map(_key, value))
    # 1, 1.0 and True are equal keys, and so are 0.0 and -0.0.
    return (type(value), repr(value)) if isinstance(value, float | bool) else value


def _for_plan(value: Any) -> Any:
    kind = type(value)
    if kind is Operand:
        align = gcd(value.address, ALIGNMENT)
        return View(value.shape, value.strides, value.dtype, align, value.slot)
    if kind is tuple:
        return tuple(map(_for_plan, value))
    return type_name(value) if kind is torch.dtype else value


def _untraced(value: Any) -> Any:
    if isinstance(value, tuple):
        items = map(_untraced, value)
        return View(*items) if type(value) is View else tuple(items)
    return plain(value)
