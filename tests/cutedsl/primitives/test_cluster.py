import pytest
import torch

from native_cutedsl.primitives import block, cluster
from native_cutedsl.primitives.memory import (
    load_input,
    load_shared,
    shared_base,
    store_global,
    wide,
)


def transpose(source, target, n, k):
    """Block r of a cluster of `n` sends element t of its row to block t."""
    cluster.announce()
    thread, rank = block.thread(), cluster.rank()
    offset, live = wide(8 * ((block.index() * n + rank) * n + thread)), thread < n
    words = load_input(source + offset, 8, live)
    cluster.await_members()
    cluster.store(cluster.address_in(thread % n, shared_base() + 8 * rank), words, live)
    cluster.sync()
    store_global(target + offset, load_shared(shared_base() + 8 * thread, 8, live), live)


def transpose_by_mail(source, target, n, k):
    thread, rank, mailbox = block.thread(), cluster.rank(), shared_base() + 8 * n
    cluster.open_mailbox(mailbox, thread == 0)
    cluster.announce()
    offset, live = wide(8 * ((block.index() * n + rank) * n + thread)), thread < n
    words = load_input(source + offset, 8, live)
    cluster.await_members()
    cluster.post(thread % n, shared_base() + 8 * rank, words, mailbox, live)
    cluster.await_mail(mailbox, 8 * n, thread == 0)
    store_global(target + offset, load_shared(shared_base() + 8 * thread, 8, live), live)


BODIES = pytest.mark.parametrize("body", [transpose, transpose_by_mail])


@BODIES
@pytest.mark.compiles
def test_compiles(probe, body):
    assert callable(probe(body, clustered=True).compile())


@BODIES
@pytest.mark.gpu
def test_each_block_reaches_every_other(probe, body):
    kernel = probe(body, clustered=True)
    for n in 2, 3, 8:
        x = torch.randint(2**62, (300, n, n))
        out = kernel.run(x, torch.zeros_like(x), n, blocks=len(x), cluster=n, smem=8 * n + 8)
        assert torch.equal(out, x.mT)
