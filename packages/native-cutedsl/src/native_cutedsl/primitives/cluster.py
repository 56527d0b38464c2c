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
    """This block's position in its cluster."""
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


# A mailbox is 8 bytes of shared memory that count arriving bytes, once. It is far quicker than
# `sync`, which also waits for the stores to global memory that are leaving the SM.


def open_mailbox(mailbox: Int32, where: memory.Where) -> None:
    """One thread of each block does this, before `announce`."""
    memory._predicated("mbarrier.init.shared.b64 [$0], 1;", [], [mailbox], where)
    emit("fence.mbarrier_init.release.cluster;", [])


def post(
    rank: Int32, address: Int32, words: Sequence[Uint32], mailbox: Int32, where: memory.Where
) -> None:
    """Store one, two or four `words` in block `rank`, after `await_members`."""
    kind, values = memory._TYPES[4 * len(words)], memory._registers(2, len(words))
    text = (
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind} [$0], {values}, [$1];"
    )
    theirs = address_in(rank, address), address_in(rank, mailbox)
    memory._predicated(text, [], [*theirs, *words], where)


def await_mail(mailbox: Int32, nbytes: Int32, where: memory.Where) -> None:
    """Wait until `nbytes` have arrived, and can be read. `where` is true in one thread."""
    text = "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;"
    memory._predicated(text, [], [mailbox, nbytes], where)
    attempt = "mbarrier.try_wait.parity.shared.b64 done, [$0], 0;"
    emit(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", [], mailbox)
