"""Plans, which need no GPU."""

import random
from math import prod

import pytest
import torch
from planning import plan_of

from native_core.kit.plan import Allocate, Context, Decline, View
from native_cutedsl.device import H100
from native_ops_index.plan import gather
from native_ops_index.plan.indexing import by_subscripts, overlaps_itself


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(*shape):
    return meta(*shape, dtype=torch.int64)


def rearranged(rng, x):
    """The same values, perhaps with the dims in another order in memory, or with gaps."""
    if x.dim() and rng.random() < 0.3:
        order = rng.sample(range(x.dim()), x.dim())
        x = x.permute(order).contiguous().permute([order.index(d) for d in range(x.dim())])
    return torch.stack([x, x], -1)[..., 0] if rng.random() < 0.1 else x


def random_subscripts(rng):
    shape = [rng.choice([1, 2, 3, 4, 5]) for _ in range(rng.randint(1, 5))]
    chosen = [rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(0, 3))]
    subscripts = [None] * rng.randint(1, len(shape))
    for dim in rng.sample(range(len(subscripts)), rng.randint(1, min(len(subscripts), 3))):
        own = [rng.choice([1, size, size]) for size in chosen[rng.choice([0, 0, 1]) :]]
        subscripts[dim] = rearranged(rng, torch.randint(shape[dim], own))
    return rearranged(rng, torch.randn(shape)), subscripts


def test_subscripts_name_atens_elements_and_give_its_layout():
    rng, planned = random.Random(0), 0
    for _ in range(3000):
        x, subscripts = random_subscripts(rng)
        expected = torch.ops.aten.index(x, subscripts)
        views = [None if index is None else View.of(index) for index in subscripts]
        indexing = by_subscripts(View.of(x), views)

        reach = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        offsets = torch.arange(reach).as_strided(indexing.shape, indexing.table_strides)
        given = (index for index in subscripts if index is not None)
        for tensor, index in zip(given, indexing.indices, strict=True):
            offsets = offsets + tensor.as_strided(indexing.shape, index.strides) * index.stride
        assert torch.equal(x.as_strided([reach], [1]).take(offsets), expected)

        plan = gather.index(Context("index", H100, force=True), View.of(x), views)
        if not isinstance(plan, Decline):
            planned += 1
            assert plan.outputs[0].strides == expected.stride(), (x.shape, x.stride(), views)
    assert planned > 1800


def test_a_layout_that_repeats_an_element_is_seen_to():
    rng = random.Random(0)
    for _ in range(500):
        shape, strides = ([rng.randint(low, 7) for _ in range(3)] for low in (1, 0))
        distinct = torch.arange(200).as_strided(shape, strides).unique().numel()
        assert overlaps_itself(View(shape, strides, "float32")) or distinct == prod(shape)
    assert not overlaps_itself(View.of(meta(5, 6, 7).transpose(0, 2)[::2]))


@pytest.mark.parametrize("count", [1 << 14, 1 << 20, 1 << 24])
@pytest.mark.parametrize("width", [1, 47, 4096])
def test_scratch_does_not_grow_with_the_indices_times_the_width(count, width):
    values = meta(count, width)
    plan = plan_of(lambda x: x.index_add_(0, ids(count), values), meta(999, width), force=True)
    buffers = [b for b in plan.scratch if isinstance(b, Allocate)]
    nbytes = sum(prod(b.shape) * getattr(torch, b.dtype).itemsize for b in buffers)
    assert nbytes < 26 * count + (3 << 20)


def add_rows(width, count=2_000_000):
    return lambda x: x.new_empty(len(x), width).index_add_(0, ids(count), meta(count, width))


@pytest.mark.parametrize(
    "call, x, usual, in_deterministic_mode",
    [
        (add_rows(128), meta(170_000), "onesweep runs", "onesweep runs"),
        (add_rows(2), meta(170_000), "atomics", "onesweep runs"),
        (add_rows(1), meta(4), "onesweep runs", "onesweep runs"),
        (add_rows(8, 100), meta(50), "too small", "held runs"),
        (lambda x: x.index_copy_(0, ids(9000), meta(9000, 64)), meta(9999, 64), "pieces", "runs"),
        (lambda x: x.scatter(1, ids(999, 500), 1), meta(999, 4096), "staged", "staged"),
        (lambda x: x.scatter(1, ids(999, 500), 0.3), meta(999, 4096), "only 0, 1", "only 0, 1"),
        (lambda x: x.index_add_(0, ids(1 << 20), ids(1 << 20)), ids(64), "tally", "tally"),
        (lambda x: x.index_select(0, ids(4096)), meta(32_000, 4096), "as quick", "as quick"),
        (lambda x: x.index_select(0, ids(1)), meta(32_000, 4096), "too small", "too small"),
        (lambda x: x.index_select(1, ids(4096)), meta(999, 4096), "staged", "staged"),
        (lambda x: x.index_select(0, ids(1 << 20)), meta(1 << 31), "32 bits", "32 bits"),
        (lambda x: x.index_add_(0, ids(9), meta(9, 4)), meta(12).unfold(0, 4, 1), "small", "share"),
    ],
)
def test_what_takes_a_call(request, call, x, usual, in_deterministic_mode):
    def outcome():
        plan = plan_of(call, x)
        return plan.reason if isinstance(plan, Decline) else plan.kernel

    assert usual in outcome()
    request.getfixturevalue("deterministic")
    assert in_deterministic_mode in outcome()


@pytest.mark.parametrize(
    "rows, width, count, kernel",
    [
        (50_001, 68, 100_003, "bands"),
        (170_000, 256, 2_000_000, "bands"),
        (170_000, 256, 200_000, "pieces"),  # few rows are chosen twice
        (170_000, 40, 2_000_000, "pieces"),  # reading the indices again would cost too much
        (170_000, 255, 2_000_000, "pieces"),  # rows are no whole vectors
        (170_000, 512, 2_000_000, "pieces"),
        (20_000, 256, 2_000_000, "pieces"),
    ],
)
def test_which_gathers_go_in_bands(rows, width, count, kernel):
    assert plan_of(lambda x: x.index_select(0, ids(count)), meta(rows, width)).kernel == kernel
