"""`native-ops report`: run a script, then show what was accelerated and why the rest was not."""

import runpy
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from native_core.activation import active_registry
from native_core.observe import stats
from native_core.routing.ledger import CallRecord

# A growing sequence has a new shape at every step, so only the commonest are listed.
SHAPES_PER_OUTCOME = 12


def run_script(script: Path, args: Sequence[str]) -> None:
    """Run it as `python script args` would. Its exception, or its exit with a failure, is ours."""
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise


def run(console: Console, script: Path, args: Sequence[str]) -> None:
    calls: Counter[CallRecord] = Counter()
    try:
        with active_registry().ledger.listening(lambda record: calls.update([record])):
            run_script(script, args)
    finally:
        show(console, calls)


def show(console: Console, calls: Counter[CallRecord]) -> None:
    if not calls:
        console.print("native-ops: no call reached an op that we override on this device.")
        console.print("`native-ops doctor` lists those ops.")
        return

    groups: dict[tuple[str, str], list[tuple[str, int]]] = {}
    for call, count in calls.most_common():
        outcome = f"{call.backend}: {call.kernel}" if call.kernel else f"declined: {call.reason}"
        groups.setdefault((call.op, outcome), []).append((call.arguments, count))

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
    console.print(table)

    accelerated = sum(count for call, count in calls.items() if call.kernel)
    console.print(f"native-ops: {accelerated} of {calls.total()} routed calls were accelerated.")
    if compiles := stats()["compile_seconds"]:
        console.print(f"Compiling took {sum(compiles.values()):.1f} s.")
