"""Clusters of blocks, from sm_90. The GPU runs a cluster's blocks together, so they may wait.

All threads of the cluster must make each barrier call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Int32

from native_cutedsl.primitives import memory
from native_cutedsl.ptx import compute, emit


def announce() -> None:
    """Say that this block has started. Pairs with `await_members`."""
    emit("barrier.cluster.arrive.relaxed;", [])


def await_members() -> None:
    """Wait until every block has started, which makes its shared memory safe to write."""
    emit("barrier.cluster.wait;", [])


def sync() -> None:
    """A barrier that also orders the cluster's memory accesses."""
    emit("barrier.cluster.arrive;", [])
    emit("barrier.cluster.wait;", [])


def address_in(rank: Any, address: Any) -> Int32:
    """Where the shared-memory `address` of block `rank` appears to `store`."""
    return compute("mapa.shared::cluster.u32", Int32, address, rank)


def store(address: Any, words: Sequence[Any], where: Any = None, nbytes: int = 0) -> None:
    memory._store("shared::cluster", address, words, where, nbytes)
