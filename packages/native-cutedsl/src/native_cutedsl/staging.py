"""Copies from global to shared memory that hold no registers while they are in flight."""

from __future__ import annotations

from typing import Any

from native_cutedsl.ptx import emit


def start_copy(shared: Any, source: Any, nbytes: Any = 16) -> None:
    """Fill 16 bytes with the first `nbytes` at `source`, then zeros. Both are 16-byte aligned."""
    emit("cp.async.cg.shared.global [$0], [$1], 16, $2;", [], shared, source, nbytes)


def await_copies() -> None:
    """Wait for this thread's copies. Other threads see them after a barrier."""
    emit("cp.async.wait_all;", [])
