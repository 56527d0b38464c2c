"""Whether the GPU waits for the host, once start-up and the cost of watching are set aside."""

from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from native_core.torch_private.profiler import Kernel, Span, busy_times

# The profiler's cost to the host, in nanoseconds. An op's is measured, and a launch's is a guess.
PER_SPAN, PER_LAUNCH = 1_500, 3_000
# About the least that an op which launches a kernel costs the host when nothing watches.
ORDINARY_OP = 4_000
# The median of these parts ignores a pause, as for a checkpoint.
PARTS, FEWEST_KERNELS = 5, 100
# Shares of the time. Between the two, an error in the costs above could decide the verdict.
HOST_BOUND_BELOW, GPU_BOUND_ABOVE = 0.6, 0.8


class Busy(NamedTuple):
    watched: float
    unwatched: float
    """An estimate, which errs high."""
    bound_by: str | None


def busy(kernels: Iterable[Kernel], spans: Sequence[Span], slowed: Container[Span]) -> Busy | None:
    """The share of the time that the GPU worked, in the later half of its work.

    Work is kernel time, so imports and the loading of weights add next to none. `spans` are in
    order within each thread. The `slowed` passed through Python, or were the first of their kind.
    """
    work = sorted((k for k in kernels if not k.is_transfer), key=lambda kernel: kernel.end)
    done = list(accumulate(kernel.end - kernel.start for kernel in work))
    later = [kernel for kernel, so_far in zip(work, done, strict=True) if 2 * so_far > done[-1]]
    if len(later) < FEWEST_KERNELS:
        return None
    costs, covered = [], dict[int, int]()
    for span in spans:
        if span.start >= covered.get(span.thread, 0):
            if span in slowed:
                covered[span.thread] = span.end
                costs.append((span.start, max(span.end - span.start - ORDINARY_OP, 0)))
            else:
                costs.append((span.start, PER_SPAN + PER_LAUNCH * bool(span.gpu)))
    shares, size = [], len(later) // PARTS
    for at in range(PARTS):
        part = later[at * size : (at + 1) * size]
        start, end = min(kernel.start for kernel in part), part[-1].end
        gpu = max(busy_times(part).total(), 1)
        overhead = sum(cost for when, cost in costs if start <= when < end)
        shares.append((gpu / max(end - start, gpu), gpu / max(end - start - overhead, gpu)))
    watched, unwatched = map(median, zip(*shares, strict=True))
    is_host, is_gpu = unwatched < HOST_BOUND_BELOW, watched > GPU_BOUND_ABOVE
    return Busy(watched, unwatched, "host" if is_host else "gpu" if is_gpu else None)
