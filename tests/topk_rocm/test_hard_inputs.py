"""Kinds of input that have broken other top-k kernels."""

import math

import pytest
import torch

pytestmark = pytest.mark.emulated

both = pytest.mark.parametrize(("kernel", "n", "k"), [("register", 2048, 16), ("radix", 8195, 65)])


def from_bits(bits):
    return torch.as_tensor(bits, dtype=torch.int64).to(torch.int32).view(torch.float32)


def scattered(background, values):
    background[torch.randperm(len(background))[: len(values)]] = values
    return background


def crowded(n, k):
    yield 1 + 0.245 * torch.rand(n)
    yield from_bits(0x3F80_0000 + torch.randint(1024, (n,)))
    yield from_bits(0xBF80_0000 + torch.randint(1024, (n,)))
    # An outlier stretches the histogram, so that everything else shares a bin.
    yield scattered(from_bits(0x3F80_0000 + torch.randint(64, (n,))), torch.tensor([3e38]))


def monotonic(n, k):
    ramp = torch.arange(float(n))
    yield from (ramp, -ramp, torch.full((n,), 2.5), (ramp // 100))


def mostly_minus_infinity(n, k):
    for finite in (0, 1, k - 1, k):
        yield scattered(torch.full((n,), -math.inf), torch.randn(finite))
    yield torch.cat([torch.full((n - 1,), -math.inf), torch.tensor([-3e38])])


def nans(n, k):
    kinds = from_bits(
        [0xFFC0_0000, 0x7FC0_0000, 0x7F80_0001, 0xFF80_0001, 0xFFFF_FFFF, 0x7F80_0000]
    )
    yield scattered(torch.randn(n), kinds.repeat(2))
    yield scattered(-torch.rand(n), kinds.repeat(k))
    yield kinds[torch.randint(5, (n,))]
    yield from_bits(torch.randint(2**32, (n,)))


def zeros_and_denormals(n, k):
    yield from_bits(torch.randint(2, (n,)) << 31)
    yield scattered(-torch.rand(n), from_bits(torch.randint(2, (2 * k,)) << 31))
    yield from_bits(torch.randint(2, (n,)) << 31 | torch.randint(4, (n,)))
    yield from_bits(1 << 31 | torch.randint(n, (n,)))


def periodic(n, k):
    """The winners all fall to a few lanes, or a few groups."""
    for period, width in ((256, 4), (256, 64), (1024, 1), (n, 4 * k)):
        yield torch.rand(n) + (torch.arange(n) % period < width)


KINDS = [crowded, monotonic, mostly_minus_infinity, nans, zeros_and_denormals, periodic]


@both
@pytest.mark.parametrize("kind", KINDS)
def test_values(amd, kind, kernel, n, k):
    amd.check(kernel, torch.stack(list(kind(n, k))), k)


@pytest.mark.parametrize("kind", KINDS)
def test_values_when_k_fills_the_block(amd, kind):
    """There is no slack then: the last select must find the k-th key exactly."""
    amd.check("radix", torch.stack(list(kind(16385, 256))), 256)


def test_crowded_bucket_at_the_largest_k(amd):
    amd.check("radix", 1 + 0.245 * torch.rand(2, 32769), 1024)


@pytest.mark.parametrize(("k", "n"), [(64, 8192), (257, 16384), (704, 32768), (1023, 32768)])
@pytest.mark.usefixtures("deterministic")
def test_four_distinct_values_in_deterministic_mode(amd, k, n):
    amd.check("radix", torch.randint(4, (2, n)).float(), k)


@pytest.mark.parametrize(("kernel", "n", "k"), [("register", 8192, 16), ("radix", 32768, 256)])
def test_sorted_and_constant_rows_cost_little_more(amd, force, kernel, n, k):
    if not amd.emulator:
        pytest.skip("counts the emulator's instructions")
    for row in (torch.randn(n), *monotonic(n, k)):
        amd.check(kernel, row, k)
    random, *others = (launch.instructions for launch in amd.emulator.launches)
    assert max(others) < 2 * random


@both
def test_ties_are_repeatable(amd, kernel, n, k):
    x = torch.randn(2, n).bfloat16().float().round(decimals=1)
    for _ in range(3):  # the emulator runs the waves in a new order each time
        amd.check(kernel, x, k)


LAYOUTS = {
    "misaligned": lambda buffer, n: buffer[1 : 1 + 3 * n].view(3, n),
    "last_token": lambda buffer, n: buffer[: 6 * n].view(2, 3, n)[:, -1, :],
    "padded_rows": lambda buffer, n: buffer[: 3 * n + 21].view(3, n + 7)[:, 2 : n + 2],
    "expanded": lambda buffer, n: buffer[:n].expand(2, n),
    "overlapping": lambda buffer, n: buffer[: n + 6].unfold(0, n, 3),
    "three_strides": lambda buffer, n: buffer.view(2, 3, 2, 1, n).permute(2, 3, 1, 0, 4),
}


@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(amd, layout, kernel, n, k):
    buffer = torch.full((12 * n,), math.nan, device=amd.device)  # a neighbour would win
    x = LAYOUTS[layout](buffer, n)
    buffer[LAYOUTS[layout](torch.arange(12 * n), n).unique()] = 0
    buffer += torch.randn_like(buffer)
    amd.check(kernel, x, k)


@both
def test_rows_more_than_four_gib_apart_with_the_winner_last(amd, kernel, n, k):
    far = 2**30 + 5  # elements. On the CPU, the pages between are never touched.
    x = torch.empty(far + n, device=amd.device).as_strided((2, n), (far, 1))
    x.copy_(torch.randn(2, n))[1, -1] = 9
    assert amd.check(kernel, x, k)[1][1, 0] == n - 1
