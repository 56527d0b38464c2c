"""Seeded layouts, dtypes and special numbers: the bits and the strides are aten's."""

import pytest
import torch

import native_core
from native_core.kit.replaying import in_gate
from native_ops_pointwise.check import assert_same_numbers

pytestmark = pytest.mark.gpu

USUAL = [torch.float32, torch.bfloat16, torch.float16]
FACTORS = [0, -0.0, -3, 2**24 + 1, 2**53, 1 / 3, 1e5, 1e-42, 1e300, torch.inf, torch.nan]


def arithmetic(rng, dtype):
    shape, name = rng.shape(), rng.choice(["add", "sub", "mul", "div"])
    a, b = rng.broadcast(shape, dtype), rng.broadcast(shape, rng.dtype(dtype))
    scaled = name in ("add", "sub") and rng.random() < 0.6
    options = {"alpha": rng.choice([0, 0.0, -0.0, 3, -0.37, 1e-30])} if scaled else {}
    if rng.random() < 0.7:
        return lambda: getattr(torch, name)(a, b, **options)
    a = rng.tensor(shape, dtype)
    return lambda: getattr(twin(a), f"{name}_")(b, **options)


def scale(rng, dtype):
    shape, factor = rng.shape(), rng.choice([*FACTORS, rng.gauss()])
    if rng.random() < 0.7:
        x = rng.broadcast(shape, rng.dtype(dtype)).expand(shape)
        return lambda: x * factor
    x = rng.tensor(shape, dtype)
    return lambda: twin(x).mul_(factor)


def copy(rng, dtype):
    shape = rng.shape()
    target, source = rng.tensor(shape, dtype), rng.broadcast(shape, rng.dtype(dtype))
    return lambda: twin(target).copy_(source)


def cat(rng, dtype):
    shape = rng.shape()
    dim, sizes = rng.randrange(len(shape)), rng.choice([[8, 16, 64], [0, 1, 3, 8]])
    parts = [
        rng.tensor([*shape[:dim], rng.choice(sizes), *shape[dim + 1 :]], dtype)
        for _ in range(rng.choice([1, 2, 2, 3, 5]))
    ]
    parts[-1] = parts[-1].to(rng.dtype(dtype))
    parts += [parts[0].new_empty(0)] * (rng.random() < 0.1)
    return lambda: torch.cat(parts, dim)


def cat_of_slices(rng, dtype):
    shape = list(rng.shape())
    dim, sizes = rng.randrange(len(shape)), rng.choice([[8], [1, 2, 3]])
    lengths = [rng.choice(sizes) for _ in range(rng.randint(5, 8))]
    shape[dim] = sum(lengths)
    parts = list(rng.tensor(shape, dtype).split(lengths, dim))
    rng.shuffle(parts)
    return lambda: torch.cat(parts, dim)


def masks(rng, dtype):
    shape = rng.shape()
    a, b, mask = (rng.broadcast(shape, dtype) for _ in range(3))
    mask, name = mask > 0, rng.choice(["lt", "le", "gt", "ge", "eq", "ne"])
    x = rng.tensor(shape, dtype)
    return rng.choice(
        [
            lambda: torch.where(mask, a, b),
            lambda: a.masked_fill(mask, -0.5),
            lambda: twin(x).masked_fill_(mask, torch.inf),
            lambda: getattr(torch, name)(a, b),
            lambda: -a.expand(shape),
        ]
    )


def twin(x):
    """A copy of its storage, with the same view of that."""
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def whole(x):
    """With the gaps between its elements, which must stay as they were."""
    return x.new_empty(0).set_(x.untyped_storage())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", [arithmetic, scale, copy, cat, cat_of_slices, masks])
def test_sweep(force, draw, kind, seed):
    rng, taken = draw(seed, "cuda"), 0
    for _ in range(30):
        call, results = kind(rng, USUAL[seed % 3]), []
        with native_core.disabled():
            expected = call()
        records = native_core.explain(lambda: results.append(call()))  # noqa: B023
        assert not [r for r in records if "raised" in str(r.reason) or "compile" in str(r.reason)]
        if any(record.kernel for record in records):
            results.append(in_gate(call))
            taken += 1
        for result in results:
            assert result.stride() == expected.stride()
            assert_same_numbers(whole(result), whole(expected))
    assert taken >= 12


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.mul, torch.div, torch.Tensor.to])
def test_every_half_precision_number(ours, source, op):
    every = torch.arange(-(2**15), 2**15, device="cuda").short().view(source)
    if op is torch.Tensor.to:
        for result in {*USUAL, torch.float64} - {source}:
            ours(every.to, result)
    else:
        ours(op, every, every[torch.randint(2**16, (256, 1))])


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_number_times_a_number(ours, source):
    every = torch.arange(-(2**15), 2**15, device="cuda").short().view(source)
    for factor in FACTORS:
        ours(torch.mul, every.expand(2, -1), factor)
