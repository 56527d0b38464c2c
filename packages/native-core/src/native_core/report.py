"""Which of a program's calls were accelerated, and why the rest were not: as text, and as JSON."""

import atexit
import json
import os
from collections import Counter
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from native_core.console import plain_console
from native_core.routing.ledger import NOT_INVARIANT, CallRecord, Ledger
from native_core.warn import warn_once

# A growing sequence has a new shape at every step, so only the commonest are listed.
SHAPES_PER_OUTCOME = 12


class Report:
    def __init__(self, ledger: Ledger) -> None:
        self.calls: Counter[CallRecord] = Counter()
        self._ledger = ledger

    def hear(self, record: CallRecord) -> None:
        self.calls[record] += 1

    @property
    def accelerated(self) -> int:
        return sum(count for call, count in self.calls.most_common() if call.kernel)

    @property
    def not_invariant(self) -> int:
        calls = self.calls.most_common()
        return sum(count for call, count in calls if (call.reason or "").endswith(NOT_INVARIANT))

    def as_json(self) -> str:
        document = {
            "routed": self.calls.total(),
            "accelerated": self.accelerated,
            "not_invariant": self.not_invariant,
            "compile_seconds": dict(self._ledger.compile_seconds),
            "calls": [call._asdict() | {"count": n} for call, n in self.calls.most_common()],
        }
        return json.dumps(document, indent=1) + "\n"

    def show(self, console: Console) -> None:
        if not self.calls:
            console.print("native-ops: no call reached an op that we override on this device.")
            console.print("`native-ops doctor` lists those ops.")
            return
        console.print(self._table())
        total = self.calls.total()
        console.print(f"native-ops: {self.accelerated} of {total} routed calls were accelerated.")
        if self.not_invariant:
            console.print(f"{self.not_invariant} calls were not batch-invariant.")
        if compiles := self._ledger.compile_seconds:
            console.print(f"Compiling took {sum(compiles.values()):.1f} s.")

    def _table(self) -> Table:
        groups: dict[tuple[str, str], list[tuple[str, int]]] = {}
        for call, count in self.calls.most_common():
            ran = f"{call.backend}: {call.kernel}" if call.kernel else f"declined: {call.reason}"
            groups.setdefault((call.op, ran), []).append((call.arguments, count))

        table = Table(box=box.SIMPLE_HEAD)
        for heading in ("op", "arguments", "calls", "outcome"):
            table.add_column(
                heading, justify="right" if heading == "calls" else "left", overflow="fold"
            )
        for (op, outcome), shapes in sorted(groups.items()):
            if rest := shapes[SHAPES_PER_OUTCOME:]:
                shapes[SHAPES_PER_OUTCOME:] = [(f"{len(rest)} more", sum(n for _, n in rest))]
            for arguments, count in shapes:
                table.add_row(op, arguments, str(count), outcome)
        return table


def write_at_exit(ledger: Ledger, folder: Path) -> None:
    """NATIVE_OPS_REPORT. A launcher or a data loader makes no routed call, and writes nothing."""
    folder = folder.absolute()  # the program may change its working folder
    folder.mkdir(parents=True, exist_ok=True)
    report = Report(ledger)
    ledger.listeners.append(report.hear)
    os.register_at_fork(after_in_child=report.calls.clear)
    atexit.register(_write, report, folder)


def _write(report: Report, folder: Path) -> None:
    if not report.calls:
        return
    # A rank's children inherit its RANK, and ranks on two machines can have one process number.
    rank = os.environ.get("RANK", "")
    name = f"rank{rank}-pid{os.getpid()}" if rank.isdecimal() else f"pid{os.getpid()}"
    try:
        (folder / f"{name}.json").write_text(report.as_json())
        with (folder / f"{name}.txt").open("w", encoding="utf-8") as file:
            report.show(plain_console(file))
    except OSError as error:
        warn_once(f"could not write the report: {error}")
