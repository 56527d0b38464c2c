"""Each dtype, direction and architecture. CI runs this file on every supported FlyDSL series."""

import pytest
import torch

pytestmark = pytest.mark.emulated


def awkward_rows(dtype, n):
    """Any bits at all; the extremes and zeros; and both among ordinary values. Misaligned."""
    width = 8 * dtype.itemsize
    raw = {16: torch.int16, 32: torch.int32}[width]
    sign = -(2 ** (width - 1))
    special = torch.tensor([0, 1, -1, sign, sign + 1, ~sign], dtype=raw)
    if dtype.is_floating_point:
        infinities = torch.tensor([torch.inf, -torch.inf], dtype=dtype).view(raw)
        special = torch.cat([special, infinities, infinities + 1])
    ordinary = (100 * torch.randn(n)).to(dtype).view(raw)
    ordinary[torch.randperm(n)[: len(special)]] = special
    rows = torch.randint(sign, -sign, (n,)).to(raw), special[torch.randint(len(special), (n,))]
    worst = special[torch.randint(2, (n,)) * 3]  # both zeros, or 0 and the least integer
    return torch.cat([special[:1], *rows, ordinary, worst]).view(dtype)


@pytest.mark.parametrize(("kernel", "n", "k"), [("register", 1024, 16), ("radix", 8195, 200)])
@pytest.mark.parametrize(
    ("arch", "dtype", "largest"),
    [
        ("gfx950", "float32", True),
        ("gfx950", "float32", False),
        ("gfx950", "float16", True),
        ("gfx950", "bfloat16", False),
        ("gfx950", "int32", True),
        ("gfx942", "float32", True),
        ("gfx942", "float16", False),
        ("gfx942", "bfloat16", True),
        ("gfx942", "int32", False),
    ],
)
def test_variant(amd, force, dtype, largest, kernel, n, k):
    x = awkward_rows(getattr(torch, dtype), n).to(amd.device)[1:].view(4, n)
    amd.check(kernel, x, k, largest)


@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_largest_block(amd, force):
    """On gfx942 this comes closest to the size of LDS."""
    amd.check("radix", torch.arange(65537.0) // 3, 1000)


@pytest.mark.parametrize("arch", ["gfx942"])
def test_odd_bfloat16_rows_are_repeatable(amd, force):
    x = torch.randn(4, 257).bfloat16().round()
    for _ in range(2):
        amd.check("radix", x, 8, sorted=False)
