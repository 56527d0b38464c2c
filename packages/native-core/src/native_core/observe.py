"""What ran: for one function, and for the whole process."""

import threading
from collections.abc import Callable
from typing import Any

from native_core.routing.ledger import CallRecord, Heard, Tally
from native_core.routing.startup import active_registry


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[CallRecord]:
    """Run `fn(*args, **kwargs)` and return a record of each routed call that it made.

    Calls from other threads are left out, except those of a backward pass, which autograd runs on
    threads of its own.
    """
    registry = active_registry()
    from native_core.torch_private.modes import in_backward_pass

    caller = threading.get_ident()
    records: list[CallRecord] = []

    def keep(call: Heard) -> None:
        if threading.get_ident() == caller or in_backward_pass():
            records.append(call.record)

    with registry.ledger.listening(keep):
        fn(*args, **kwargs)
    return records


def stats() -> dict[str, dict[str, Any]]:
    """Totals for this process.

    `accepted[op][kernel]` and `declined[op][reason]` count calls; `compile_seconds[kernel]` is the
    time spent compiling.
    """
    ledger = active_registry().ledger
    return {
        "accepted": _totals(ledger.accepted),
        "declined": _totals(ledger.declined),
        "compile_seconds": dict(ledger.compile_seconds),
    }


def _totals(tallies: dict[str, Tally]) -> dict[str, dict[str, int]]:
    return {op: totals for op, tally in list(tallies.items()) if (totals := tally.totals())}
