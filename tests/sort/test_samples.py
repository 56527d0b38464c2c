"""A sample only steers `buckets` and `bracket`, so their results are exact however it misleads."""

import pytest
import torch

from native_core.gate.link import forget
from native_core.kit.accuracy import assert_equal
from native_ops_sort.plan import select

pytestmark = pytest.mark.gpu


def sampled_indices(length):
    """Those of a sample of any size, as `samples.py` draws them."""
    for bits in range(4, 13):
        number = torch.arange(1 << bits)
        noise = number * 0x9E3779B1 & 0xFFFFFFFF
        noise = (noise ^ noise >> 15) * 0x85EBCA77 & 0xFFFFFFFF
        yield (number * length >> bits) + (noise * (length >> bits) >> 32)


def assert_selects(ours, data):
    x, order, length = data.cuda(), data.sort(stable=True).indices, data.shape[-1]
    for rank in 0, length // 50, length // 2, length - 1:
        assert_equal("indices", ours(x.kthvalue, rank + 1).indices.cpu(), order[:, rank])
    if data.dtype == torch.float32:
        ours(x.quantile, torch.tensor([0.02, 0.5, 0.51, 0.9, 1], device="cuda"), 1)


@pytest.mark.parametrize("decoy", [-1e3, 0, 1e3])
@pytest.mark.parametrize("ties", [False, True])
def test_a_sample_that_is_all_decoys(ours, decoy, ties):
    """One or two buckets get nearly the whole row, and the bracket misses."""
    data = 3 * torch.randn(2, 100_003)
    data = data.round() + 0.5 if ties else data
    data[:, torch.cat([*sampled_indices(100_003)])] = decoy
    for descending in False, True:
        expected = data.sort(descending=descending, stable=True).indices
        assert_equal("indices", ours(data.cuda().sort, 1, descending).indices.cpu(), expected)
    assert_equal("indices", ours(data.cuda().topk, 60_000).indices.cpu(), expected[:, :60_000])
    assert_selects(ours, data)
    assert_selects(ours, (data * 2**31).long())


@pytest.mark.parametrize(
    "length, room",
    [(300_007, {"candidates": 30}), (300_017, {"finalists": 2}), (300_023, {"rows": 1})],
    ids=str,
)
def test_less_scratch_than_a_search_needs(ours, monkeypatch, length, room):
    choose = select.choose_bracket
    monkeypatch.setattr(select, "choose_bracket", lambda *args: choose(*args)._replace(**room))
    forget()
    data = torch.randn(2, length)
    for hard in data, data.sort().values, data.round().to(torch.int8), (data * 2**40).long():
        assert_selects(ours, hard)
    forget()


def test_neighbouring_ranks_in_different_buckets(ours):
    """Among so many, some of the upper ranks are a splitter."""
    x = torch.rand(1500, 65_538, device="cuda").argsort().float()
    assert (ours(x.quantile, 0.5, 1) == 32_768.5).all()
