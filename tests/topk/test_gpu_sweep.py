"""Seeded random shapes, strides, dtypes and data, against a stable sort."""

import random

import pytest
import torch

from native_ops_topk.ops import DTYPES

pytestmark = pytest.mark.gpu

ELEMENTS = 2**21


def log_uniform(rng, high):
    return min(int((high + 1) ** rng.random()), high)


def laid_out(rng, x):
    """A GPU copy of `x` with its dims permuted in memory, padded, and at an odd offset."""
    order = list(range(x.dim()))
    if rng.random() < 0.3:
        rng.shuffle(order)
    strides, step = [0] * x.dim(), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * x.shape[dim] + rng.choice([0, 0, 0, 1, 8])
    offset = rng.choice([0, 0, 1, 2, 7])
    storage = torch.empty(step + offset, dtype=x.dtype, device="cuda")
    return storage.as_strided(x.shape, strides, offset).copy_(x)


@pytest.mark.parametrize("seed", range(56))
def test_sweep(exact, sample, distributions, seed):
    rng = random.Random(seed)
    dtype = getattr(torch, DTYPES[seed % len(DTYPES)])
    for _ in range(5):
        n = log_uniform(rng, ELEMENTS)
        shape = [n]
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            shape.insert(0, log_uniform(rng, ELEMENTS // torch.Size(shape).numel()))
        k = rng.choice([log_uniform(rng, n), log_uniform(rng, min(n, 100)), rng.randint(1, n)])
        dim = rng.choice([-1, rng.randrange(len(shape))])
        largest, sorted = seed % 2 == 0, rng.random() < 0.7
        for name in ["normal", *rng.sample(distributions, 2)]:
            x = laid_out(rng, sample(name, shape, dtype).movedim(-1, dim))
            exact(x, k, dim, largest, sorted, note=name)
