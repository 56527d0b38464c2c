import zlib

import pytest
import torch

from native_core.kit.replaying import in_both
from native_ops_topk.check import stable_topk

INTEGER_TWIN = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def normal(shape, dtype, rng):
    if dtype.is_floating_point:
        return torch.randn(shape, generator=rng)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, generator=rng)


def extremes(dtype):
    if dtype.is_floating_point:
        return torch.tensor([-torch.inf, torch.inf, torch.nan])
    return torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0])


def constant(shape, dtype, rng):
    """Each row is one value, and the extremes are among them."""
    return extremes(dtype)[torch.randint(3, (*shape[:-1], 1), generator=rng)].expand(shape)


def masked(shape, dtype, rng):
    """Mostly the lowest value, which is also what kernels pad with."""
    hidden = torch.rand(shape, generator=rng) < 0.99
    return torch.where(hidden, extremes(dtype)[0], normal(shape, dtype, rng))


def low_bits(shape, dtype, rng):
    """Values that differ only in their low bits, and one outlier that stretches their range."""
    if not dtype.is_floating_point:
        x = torch.randint(100, shape, generator=rng)
    else:
        x = 1 + torch.randint(1024, shape, generator=rng) * torch.finfo(dtype).eps
    x[..., shape[-1] // 2] = extremes(dtype)[1]
    return x


def special(shape, dtype, rng):
    """Both zeros, both infinities, subnormals, and NaNs of both signs with payloads."""
    if not dtype.is_floating_point:
        return extremes(dtype)[torch.randint(3, shape, generator=rng)]
    twin = INTEGER_TWIN[dtype.itemsize]
    inf = torch.tensor(torch.inf, dtype=dtype).view(twin).item()
    positive = torch.tensor([0, 1, 2, inf, inf + 1, inf + 5, torch.iinfo(twin).max], dtype=twin)
    patterns = torch.cat([positive, positive | torch.iinfo(twin).min]).view(dtype)
    # Rare NaNs and infinities in some rows let the zeros reach the top.
    choices = torch.randint(len(patterns), shape, generator=rng)
    rarity = torch.rand((*shape[:-1], 1), generator=rng) ** 8
    zeros = torch.randint(2, shape, generator=rng) * len(positive)
    return patterns[torch.where(torch.rand(shape, generator=rng) < rarity, choices, zeros)]


DISTRIBUTIONS = {
    "normal": normal,
    "constant": constant,
    "four-valued": lambda shape, dtype, rng: torch.randint(4, shape, generator=rng),
    "ascending": lambda *args: normal(*args).sort().values,
    "descending": lambda *args: normal(*args).sort(descending=True).values,
    "periodic": lambda shape, *_: (torch.arange(shape[-1]) % 128).expand(shape),
    "masked": masked,
    "low-bits": low_bits,
    "special": special,
}


@pytest.fixture
def distributions():
    return list(DISTRIBUTIONS)


@pytest.fixture
def sample(request):
    """`sample(distribution, shape, dtype)` is a CPU tensor, seeded by the test's name."""
    rng = torch.Generator().manual_seed(zlib.crc32(request.node.name.encode()))

    def draw(distribution, shape, dtype=torch.float32):
        return DISTRIBUTIONS[distribution](tuple(shape), dtype, rng).to(dtype).contiguous()

    return draw


@pytest.fixture
def ours(force):
    """`ours(fn, *args)` is the result of `fn`, with every top-k on our kernel, twice over:
    from Python, and with the same bits from the gate."""

    def run(fn, *args, kernel=None, **kwargs):
        return in_both(lambda: fn(*args, **kwargs), "topk", kernel)

    return run


@pytest.fixture
def exact(ours):
    """Run our top-k and compare it, bit for bit, with a stable sort on the CPU."""

    def check(x, k, dim=-1, largest=True, sorted=True, kernel=None, note=""):
        result = ours(torch.topk, x, k, dim, largest, sorted, kernel=kernel)
        assert result.values.is_contiguous() and result.indices.is_contiguous()
        pairs = []
        for values, indices in (result, stable_topk(x, k, dim, largest)):
            bits, indices = values.cpu().view(INTEGER_TWIN[x.itemsize]), indices.cpu()
            if not sorted:
                indices, order = indices.sort(dim)
                bits = bits.gather(dim, order)
            pairs.append({"indices": indices, "bits": bits})
        call = f"{note} {x.dtype} {x.shape} {x.stride()} {k=} {dim=} {largest=} {sorted=}"
        torch.testing.assert_close(*pairs, rtol=0, atol=0, msg=lambda text: f"{call}: {text}")
        return result

    return check
