"""A report's document as text."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Call = dict[str, Any]

# A growing sequence has a new shape at every step, so only the costliest are listed.
SHAPES_PER_OUTCOME = 12

_BUSY = (
    "In the later half of its work, the GPU was busy {watched:.0%} of the time, "
    "or about {unwatched:.0%} without first calls and the report's overhead."
)
_VERDICTS = {
    "host": "The program is bound by the host: no kernel can shorten the time that the GPU waits.",
    "gpu": "The program is bound by the GPU.",
    None: "That does not show whether the host or the GPU holds the program back.",
}


def show(document: dict[str, Any], console: Console) -> None:
    calls, gpu_ms = document["calls"], document["gpu_ms"]
    if gpu_ms:
        console.print(_ops(gpu_ms, document["ops"], calls))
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
    if busy := document["busy"]:
        console.print(_BUSY.format_map(busy))
        console.print(_VERDICTS[busy["bound_by"]])
    if document["interruption"]:
        console.print(f"The times end early, because {document['interruption']}.")
    if document["not_invariant"]:
        console.print(f"{document['not_invariant']} calls were not batch-invariant.")
    if compiles := document["compile_seconds"]:
        console.print(f"Compiling took {sum(compiles.values()):.1f} s.")


def _ops(gpu_ms: dict[str, float], ops: dict[str, Any], calls: Sequence[Call]) -> Table:
    table = _table(
        "op", "arguments", "calls", "GPU ms", "share", "ours, ms", "saved ms", "time / floor"
    )
    total = sum(gpu_ms.values())

    def add(op: str, row: dict[str, Any], ours: Sequence[Call] = ()) -> None:
        ms, ratio = row["gpu_ms"], row.get("over_floor")
        floor = f"{ratio:.1f}" if ratio else row.get("no_floor")
        what = op, row.get("arguments"), str(row.get("count") or "")
        table.add_row(*what, f"{ms:.2f}", f"{ms / total:.1%}", *_times(ours), floor)

    for op, row in ops.items():
        add(op, row, [c for c in calls if c["kernel"] and c["op"].partition(".")[0] == op])
        for shape in row["shapes"]:
            add("", shape)
    if rest := list(gpu_ms.values())[len(ops) :]:
        add(f"{len(rest)} more", {"gpu_ms": sum(rest)})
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
