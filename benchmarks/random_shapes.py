"""The inputs of seeded random calls.

Sizes are log-uniform. Some rows are very short, some calls are small, and some inputs are views:
with gaps, out of line, transposed, or expanded along any dim.
"""

from __future__ import annotations

import math
import random

from native_core.plugin import Workload

MOST_ELEMENTS = 2**26


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return min(int(low * ((high + 1) / low) ** rng.random()), high)


def random_shape(rng: random.Random, rank: int, least_bits: int = 10) -> tuple[int, ...]:
    """The bits of a log-uniform size, shared out among the dims. One may be very short."""
    shares = [rng.random() + 0.05 for _ in range(rank)]
    bits = rng.uniform(least_bits, math.log2(MOST_ELEMENTS))
    if rank > 1 and rng.random() < 0.2:
        length, dim = log_uniform(rng, 2, 20), rng.choice([rank - 1, rng.randrange(rank)])
        others = _shared_out(bits - math.log2(length), shares[1:])
        return *others[:dim], length, *others[dim:]
    return _shared_out(bits, shares)


def _shared_out(bits: float, shares: list[float]) -> tuple[int, ...]:
    return tuple(int(2 ** (bits * share / sum(shares))) + 1 for share in shares)


def rounded(rng: random.Random, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Half the time, with a last dim that is a multiple of 8, as most models' are."""
    return (*shape[:-1], max(shape[-1] // 8 * 8, 8)) if rng.random() < 0.5 else shape


def random_view(rng: random.Random, shape: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
    """A tensor's shape, and the setup that makes a view of it with `shape`."""
    dim, kind = rng.randrange(len(shape)), rng.random()
    if kind < 0.2:
        dim, gap = rng.choice([dim, len(shape) - 1]), rng.choice([1, 1, 3, 8])
        stored = (*shape[:dim], shape[dim] + gap, *shape[dim + 1 :])
        return stored, f"x = x.narrow({dim}, {rng.choice([0, gap])}, {shape[dim]}); "
    if kind < 0.3 and dim > 0:
        stored = (*shape[: dim - 1], shape[dim], shape[dim - 1], *shape[dim + 1 :])
        return stored, f"x = x.transpose({dim - 1}, {dim}); "
    if 0.3 <= kind < 0.4:
        return (*shape[:dim], 1, *shape[dim + 1 :]), f"x = x.expand({shape}); "
    return shape, ""


def random_windows(rng: random.Random, shape: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
    """As `random_view`, or else sliding windows."""
    if rng.random() < 0.1 and len(shape) > 1:
        return (*shape[:-2], shape[-2] + shape[-1] - 1), f"x = x.unfold(-1, {shape[-1]}, 1)"
    return random_view(rng, shape)


def workload(shape: tuple[int, ...], setup: str, dtype: str, call: str) -> Workload:
    return Workload(f"{dtype}{list(shape)} {setup} {call}", shape, dtype, call, setup=setup)
