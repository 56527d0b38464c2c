"""The `replay=` hook of `register_planned_override`, as a recording that pins every size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from native_core.gate.program import (
    Buffer,
    Code,
    InvalidProgram,
    Invoke,
    Pointer,
    Program,
    validate,
)
from native_core.gate.question import Question
from native_core.kit.dtypes import type_name
from native_core.replay import INPUT, STREAM, Address, Replay


class ReplayRecorder:
    def __init__(self, plan: Callable[..., Any], replay: Callable[[Any], Replay | None]) -> None:
        self._plan, self._replay = plan, replay

    def covers(self, question: Question) -> bool:
        """The hook's promise is about the first argument, so that must be the only tensor."""
        return len(question.operands) == 1 and question.values[0] is question.operands[0]

    def trace(self, question: Question, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        question.pin()
        return self._plan(*args, **kwargs)

    def record(
        self, plan: Any, question: Question, result: Any
    ) -> tuple[Program, list[Code]] | None:
        if (replay := self._replay(plan)) is None:
            return None
        if not question.schema.is_functional:
            raise InvalidProgram("a Replay returns new tensors, and this op writes to an argument")
        buffers = [Buffer(tuple(shape), type_name(dtype)) for shape, dtype in replay.buffers]
        results = result if isinstance(result, tuple | list) else [result]
        if not all(map(_describes, buffers, results)) or len(buffers) < len(results):
            raise InvalidProgram("its first buffers are not the tensors that `run` returned")
        launch = Invoke(0, [_argument(argument) for argument in replay.arguments])
        program = Program(buffers, [launch], range(1, 1 + len(question.schema.returns)))
        validate(program, question)
        return program, [Code(replay.launch, replay.stream, replay.counter)]


def _describes(buffer: Buffer, result: Any) -> bool:
    is_plain = isinstance(result, torch.Tensor) and result.is_contiguous()
    return is_plain and buffer == Buffer(tuple(result.shape), type_name(result.dtype))


def _argument(argument: Any) -> Any:
    if not isinstance(argument, Address):
        return argument
    if argument in (INPUT, STREAM):
        return Pointer(0 if argument == INPUT else None)
    if argument.of != "buffer" or argument.number < 0:
        raise InvalidProgram(f"{argument} is no address")
    return Pointer(1 + argument.number)
