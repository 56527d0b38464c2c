"""Seeded random shapes, views and dims against float64."""

import math
import random

import pytest
import torch

from native_ops_reductions.ops import OPS

pytestmark = pytest.mark.gpu

NAMES = [op.name for op in OPS]

ONE_DIM = ("prod", "aminmax", "max", "min", "argmax", "argmin")


def random_view(rng, dtype, scale, offset):
    weights = [rng.random() for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
    bits = rng.uniform(6, 22)
    shape = [int(2 ** (bits * weight / sum(weights))) + 2 for weight in weights]
    if rng.random() < 0.5:
        shape[-1] = -(-shape[-1] // 16) * 16
    skew = rng.choice([0, 0, 0, 1])
    x = (torch.randn(math.prod(shape) + skew, device="cuda") * scale + offset).to(dtype)
    x = x[skew:].view(shape)
    if rng.random() < 0.2:
        x = x[..., :-1]
    return x.permute(rng.sample(range(x.dim()), x.dim())) if rng.random() < 0.25 else x


@pytest.mark.parametrize("op", ["sum", "argmax", "var"])
@pytest.mark.parametrize(
    "shape, dim", [((6001, 3333), 1), ((1301, 50_001), 1), ((9001, 2004), 0), ((3, 5003, 1201), 1)]
)
def test_the_tilings_of_large_inputs(op, shape, dim, ours, function_of):
    ours(lambda x: function_of(op)(x, dim), torch.randn(shape, device="cuda"))


@pytest.mark.parametrize("op", NAMES)
def test_random_calls(op, ours, function_of):
    rng = random.Random(op)
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64])
    for _ in range(8):
        x = random_view(rng, dtype, *((1e-3, 1) if op == "prod" else (1, rng.choice([0, 0.01]))))
        if op in ("any", "all", "count_nonzero"):
            x.masked_fill_(x.abs() < (3.5 if op == "any" else 1e-3), 0)
        dims = rng.sample(range(x.dim()), rng.randint(1, x.dim()))
        arguments = {"dim": dims[0] if op in ONE_DIM else dims}
        if op != "count_nonzero":
            arguments["keepdim"] = rng.random() < 0.5
        ours(lambda x, arguments=arguments: function_of(op)(x, **arguments), x)
