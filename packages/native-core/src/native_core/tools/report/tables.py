"""A report's document as text."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Call = dict[str, Any]

# A growing sequence has a new shape at every step, so only the costliest are listed.
SHAPES_PER_OUTCOME = 12
MOST_OPS = 20


def show(document: dict[str, Any], console: Console) -> None:
    calls, gpu_ms = document["calls"], document["gpu_ms"]
    if gpu_ms:
        console.print(_ops(gpu_ms, calls))
    if calls:
        console.print(_calls(calls, timed=bool(gpu_ms)))
        counts = f"{document['accelerated']} of {document['routed']}"
        console.print(f"native-ops: {counts} routed calls were accelerated.")
    else:
        console.print("native-ops: no call reached an op that we override on this device.")
        console.print("`native-ops doctor` lists those ops.")
    if (saved := _total(calls, "saved_ms")) is not None:
        total = sum(gpu_ms.values())
        console.print(f"The GPU worked for {total:.2f} ms. aten would add about {saved:.2f} ms.")
    if document["interruption"]:
        console.print(f"The times end early, because {document['interruption']}.")
    if document["not_invariant"]:
        console.print(f"{document['not_invariant']} calls were not batch-invariant.")
    if compiles := document["compile_seconds"]:
        console.print(f"Compiling took {sum(compiles.values()):.1f} s.")


def _ops(gpu_ms: dict[str, float], calls: Sequence[Call]) -> Table:
    table, total = _table("op", "GPU ms", "share", "ours, ms", "saved ms"), sum(gpu_ms.values())
    ranked = list(gpu_ms.items())
    if rest := ranked[MOST_OPS:]:
        ranked[MOST_OPS:] = [(f"{len(rest)} more", sum(ms for _, ms in rest))]
    for op, ms in ranked:
        ours = [call for call in calls if call["kernel"] and call["op"].partition(".")[0] == op]
        table.add_row(op, f"{ms:.2f}", f"{ms / total:.1%}", *_times(ours))
    return table


def _calls(calls: Sequence[Call], timed: bool) -> Table:
    groups: dict[tuple[str, str], list[Call]] = {}
    for call in sorted(calls, key=lambda call: -(call["gpu_ms"] or 0)):
        ran = "{backend}: {kernel}" if call["kernel"] else "declined: {reason}"
        groups.setdefault((call["op"], ran.format_map(call)), []).append(call)

    table = _table("op", "arguments", "calls", *("GPU ms", "saved ms") * timed, "outcome")
    for op, outcome in sorted(groups, key=lambda key: (-(_total(groups[key], "gpu_ms") or 0), key)):
        group = groups[op, outcome]
        rows = [(call["arguments"], [call]) for call in group[:SHAPES_PER_OUTCOME]]
        if rest := group[SHAPES_PER_OUTCOME:]:
            rows.append((f"{len(rest)} more", rest))
        for arguments, some in rows:
            count = sum(call["count"] for call in some)
            table.add_row(op, arguments, str(count), *_times(some) * timed, outcome)
    return table


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        is_text = heading in ("op", "arguments", "outcome")
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    return table


def _times(calls: Sequence[Call]) -> list[str]:
    totals = (_total(calls, field) for field in ("gpu_ms", "saved_ms"))
    return ["" if ms is None else f"{ms:.2f}" for ms in totals]


def _total(calls: Sequence[Call], field: str) -> float | None:
    known = [call[field] for call in calls if call[field] is not None]
    return sum(known) if known else None
