"""Copies from global to shared memory that hold no registers while they are in flight."""

from __future__ import annotations

from typing import Any

from native_cutedsl.ptx import emit


def start_copy(shared: Any, source: Any) -> None:
    """Copy 16 bytes. Both addresses are 16-byte aligned."""
    emit("cp.async.cg.shared.global [$0], [$1], 16;", [], shared, source)


def await_copies() -> None:
    """Wait for this thread's copies. Other threads see them after a barrier."""
    emit("cp.async.wait_all;", [])
