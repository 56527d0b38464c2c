"""The edges of the ranges that the default plan accepts, and a sweep of what force adds."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.emulated


def rows_with_winners_at_both_ends(rows, n):
    x = torch.randn(rows, n)
    x[:, [0, n - 1]] = 9.0
    x[-1] = x[-1].round()  # and one row of ties
    return x


@pytest.mark.parametrize("n", [1024, 2048, 4096, 8192])
@pytest.mark.parametrize("k", [2, 4, 8, 16])
def test_register(amd, k, n):
    amd.check("register", rows_with_winners_at_both_ends(5, n), k)


@pytest.mark.parametrize(
    ("k", "n"),
    [
        (64, 8192), (64, 32768), (65, 8193), (129, 20001), (256, 8192), (256, 32768),
        (257, 16384), (383, 32768), (384, 32768), (384, 131072), (513, 32769), (831, 131072),
        (832, 32768), (1024, 32768), (1024, 262144),
    ],
)  # fmt: skip
def test_radix(amd, k, n):
    amd.check("radix", rows_with_winners_at_both_ends(2, n), k)
    if amd.emulator:  # few enough registers for the most waves that a compute unit holds
        assert amd.emulator.launches[-1].kernel.metadata[".vgpr_count"] <= 64


@settings(max_examples=40)
@given(
    n=st.integers(1, 300) | st.integers(300, 6000),
    k=st.integers(1, 256),
    offset=st.integers(0, 63),
    distinct=st.sampled_from([1, 2, 50, 10**6]),
    rising=st.booleans(),
)
def test_any_k_and_n_by_force(amd, force, n, k, offset, distinct, rising):
    k = min(k, n)
    buffer = (
        torch.randint(distinct, (offset + n,), generator=torch.Generator().manual_seed(n)) - 1.0
    )
    x = (buffer.sort().values if rising else buffer).to(amd.device)[offset:]
    amd.check(amd.planners[0].plan(x, k).kernel, x, k)
