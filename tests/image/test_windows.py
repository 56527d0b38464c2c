"""The bounds of each kind of window hold for the matrix that aten applies. Tables and lines in
shared memory are sized by them."""

import random
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

from native_ops_image.plan import windows
from native_ops_image.spec import CUBIC, LINEAR, NEAREST, REFLECT, REPLICATE


def resizing(rng, n):
    mode, kind = rng.choice(
        [("nearest", NEAREST), ("nearest-exact", NEAREST), ("bilinear", LINEAR), ("bicubic", CUBIC)]
    )
    factor, aligns = 2 ** rng.uniform(-5, 5), kind != NEAREST and rng.random() < 0.4
    size, by_factor = max(int(n * factor), 1), n * factor >= 1 and rng.random() < 0.5
    options = {"scale_factor": (1, factor)} if by_factor else {"size": (1, size)}
    options |= {} if kind == NEAREST else {"align_corners": aligns}
    dim = windows.resized(kind, n, size, factor if by_factor else None, True, aligns)
    return dim, lambda x: F.interpolate(x[:, :, None], mode=mode, **options)[:, :, 0]


def pooling(rng, n):
    length, stride, dilation = rng.randint(1, 9), rng.randint(1, 9), rng.choice([1, 1, 2, 3])
    options = length, stride, rng.randint(0, length // 2), dilation, rng.random() < 0.5
    return windows.strided(n, *options), lambda x: F.max_pool1d(x, *options)


def adaptive_pooling(rng, n):
    size = rng.randint(1, 2 * n)
    return windows.adaptive(n, size), lambda x: F.adaptive_avg_pool1d(x, size)


def padding(rng, n):
    mode, kind = rng.choice([("reflect", REFLECT), ("replicate", REPLICATE)])
    sides = rng.randint(-3, 9), rng.randint(-3, 9)
    return windows.padded(kind, n, *sides), lambda x: F.pad(x, sides, mode)


@pytest.mark.parametrize("make", [resizing, pooling, adaptive_pooling, padding])
def test_the_bounds_hold(make):
    rng, checked = random.Random(make.__name__), 0
    for _ in range(400):
        dim, apply = make(rng, n := int(100 ** rng.random()))
        if dim is None:
            continue
        checked += 1
        # A NaN spreads through a weight of zero too.
        reads = apply(torch.zeros(n, n).fill_diagonal_(torch.nan)[None])[0].isnan()
        for matrix, reach in (reads.T, dim.reach(False)), (reads, dim.reach(True)):
            assert matrix.shape == (reach.targets, reach.sources), dim
            assert matrix.sum(1).max() <= reach.taps, dim
            targets, sources = matrix.nonzero().T
            gaps = sources * reach.targets - targets * reach.sources
            assert -reach.before <= Fraction(int(gaps.min()), reach.targets), dim
            assert Fraction(int(gaps.max()), reach.targets) <= reach.after, dim
    assert checked > 200


@pytest.mark.parametrize("size, factor", [(20, 1.5), (10, 1.5), (10, 1.05), (15, float("inf"))])
def test_a_factor_must_give_the_size(size, factor):
    assert windows.resized(LINEAR, 10, 15, 1.5, True, False)
    assert windows.resized(LINEAR, 10, size, factor, True, False) is None
