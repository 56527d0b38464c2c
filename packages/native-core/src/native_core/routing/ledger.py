"""What ran: counters that are always on, and per-call records for whoever listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_uint64
from typing import Any, NamedTuple

from native_core.base.dtypes import type_name
from native_core.gate import link

#: Ends the reason of a declined call that the batch-invariant mode would have covered.
NOT_INVARIANT = " (not batch-invariant)"


class CallRecord(NamedTuple):
    """One routed call. `backend` and `kernel` are None, and `reason` is set, if it was declined."""

    op: str
    backend: str | None
    kernel: str | None
    reason: str | None
    #: The call's arguments, such as "float32[64, 50257], 50".
    arguments: str


class Heard(NamedTuple):
    record: CallRecord
    overload: str
    """Such as "aten::topk.values"."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Listener = Callable[[Heard], None]


class Tally(dict[str, int]):
    """Counts by text. Reasons may quote sizes, so the number of distinct texts is bounded."""

    LIMIT = 256

    def __init__(self) -> None:
        self._gated: dict[str, c_uint64] = {}

    def add(self, text: str) -> None:
        text = text if text in self or len(self) < self.LIMIT else "(others)"
        self[text] = self.get(text, 0) + 1

    def counter(self, text: str) -> c_uint64:
        """Where the gate counts the calls that it answers, for a text already counted here."""
        return self._gated.setdefault(text if text in self else "(others)", c_uint64())

    def standing_counter(self, text: str) -> c_uint64:
        """As `counter`, for calls that never reach Python at all."""
        self.setdefault(text, 0)
        return self.counter(text)

    def by_gate(self) -> int:
        """How many of the calls never entered Python."""
        return sum(counter.value for counter in list(self._gated.values()))

    def totals(self) -> dict[str, int]:
        gated = {text: counter.value for text, counter in list(self._gated.items())}
        totals = ((text, count + gated.get(text, 0)) for text, count in list(self.items()))
        return {text: count for text, count in totals if count}


class Ledger:
    def __init__(self) -> None:
        self.accepted: dict[str, Tally] = {}
        self.declined: dict[str, Tally] = {}
        self.compile_seconds: dict[str, float] = {}
        self.listeners: list[Listener] = []

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Hear of every routed call, from any thread."""
        try:
            self.listeners.append(listener)
            link.forget()  # and the router tells the gate nothing while anyone listens
            yield
        finally:
            self.listeners.remove(listener)


_MOST_SHOWN = 16  # of a list, such as an optimiser's tensors


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    import torch

    def one(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            shape = "[nested]" if value.is_nested else list(value.shape)
            return f"{type_name(value.dtype)}{shape}"
        if isinstance(value, list):
            rest = [f"and {len(value) - _MOST_SHOWN} more"] * (len(value) > _MOST_SHOWN)
            return f"[{', '.join([*map(one, value[:_MOST_SHOWN]), *rest])}]"
        return str(value)

    return ", ".join([*map(one, args), *(f"{k}={one(v)}" for k, v in kwargs.items())])
