"""Clusters of blocks, from sm_90. The GPU runs a cluster's blocks together, so they may wait.

A cluster is the grid's whole second axis: `grid=(n, blocks, 1), cluster=(1, blocks, 1)`.
All threads of the cluster must make each barrier call.
"""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Int32, Uint32, cute

from native_cutedsl.primitives import memory
from native_cutedsl.ptx import compute, emit


def rank() -> Int32:
    """This block's place in its cluster."""
    return Int32(cute.arch.block_idx()[1])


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


def address_in(rank: Int32, address: Int32) -> Int32:
    """Where the shared-memory `address` of block `rank` appears to `store`."""
    return compute("mapa.shared::cluster.u32", Int32, address, rank)


def store(
    address: Int32, words: Sequence[Uint32], where: memory.Where = None, nbytes: int = 0
) -> None:
    memory._store("shared::cluster", address, words, where, nbytes)
