import pytest
import torch
from cutlass import Int32

from native_cutedsl.primitives import block, memory
from native_cutedsl.primitives.memory import wide

THREADS = 64
WIDTHS = 1, 2, 4, 8, 16


def reverse_at_each_width(source, target, n, k):
    thread = block.thread()
    for i, width in enumerate(WIDTHS):
        shared = memory.shared_base() + 16 * THREADS * i
        words = memory.load_input(source + wide(thread * width), width, thread < n, 0xABABABAB)
        memory.store_shared(shared + thread * width, words, nbytes=width)
        block.sync()
        words = memory.load_shared(shared + (THREADS - 1 - thread) * width, width)
        address = target + wide(16 * THREADS * i + thread * width)
        memory.store_global(address, words, (thread & 3) != 0, width)


def count_copied_bytes(source, target, n, k):
    thread, tickets = block.thread(), memory.shared_base() + 16 * THREADS
    counts = tickets + 4 * THREADS
    memory.start_copy(memory.shared_base() + 16 * thread, source + wide(16 * thread))
    memory.store_shared(tickets + 8 * thread, [0, 0])
    memory.await_copies()
    block.sync()
    bin = Int32(memory.load_shared(memory.shared_base() + 15 * thread, 1)[0])
    ticket = memory.fetch_add_shared(tickets + 4 * bin, 2)
    memory.increment_shared(counts + 4 * bin, thread < n)
    block.sync()
    memory.add_global(target + wide(4 * thread), memory.load_shared(counts + 4 * thread, 4)[0])
    memory.store_global(target + wide(4 * (THREADS + thread)), [ticket])


@pytest.mark.compiles
@pytest.mark.parametrize("body", [reverse_at_each_width, count_copied_bytes])
def test_compiles(probe, body):
    assert callable(probe(body).compile())


@pytest.mark.gpu
def test_a_skipped_load_gives_its_fill_and_a_skipped_store_nothing(probe):
    x, n = torch.randint(256, (16 * THREADS,), dtype=torch.uint8), 41
    blank = torch.full((len(WIDTHS), 16 * THREADS), 0xEE, dtype=torch.uint8)
    expected = blank.clone()
    for plane, width in zip(expected, WIDTHS, strict=True):
        loaded = x[: THREADS * width].view(THREADS, width).clone()
        loaded[n:] = 0xAB
        stored = loaded.flip(0)
        stored[::4] = 0xEE
        plane[: THREADS * width] = stored.flatten()
    out = probe(reverse_at_each_width).run(x, blank, n, threads=THREADS, smem=blank.numel())
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_atomics_lose_nothing_on_crowded_counters(probe):
    x, n = torch.randint(3, (16 * THREADS,), dtype=torch.uint8), 41
    bins = x[::15][:THREADS].long()
    before = torch.full((2, THREADS), 100, dtype=torch.int32)
    counts, tickets = probe(count_copied_bytes).run(x, before, n, threads=THREADS, smem=2048)
    assert counts.tolist() == (100 + bins[:n].bincount(minlength=THREADS)).tolist()
    for bin in range(3):
        drawn = sorted(tickets[bins == bin].tolist())
        assert drawn == list(range(0, 2 * len(drawn), 2))
