"""Rows with the largest finite numbers, as masks leave them: finite for aten is finite for us."""

import pytest
import torch
import torch.nn.functional as F

import native_core
from native_core.kit.replaying import in_both
from native_core.torch_private.aliases import tree_leaves

pytestmark = pytest.mark.gpu

ALONG = "softmax log_softmax logsumexp logcumsumexp mean var_mean std_mean".split()
OPS = {
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in ALONG},
    "layer_norm": lambda x: torch.native_layer_norm(x, x.shape[1:], None, None, 1e-5),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:]),
    "group_norm": lambda x: torch.native_group_norm(x, None, None, *x.shape, 1, 1, 1e-5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_finite_for_aten_is_finite_for_us(force, name, dtype):
    torch.manual_seed(0)
    limits = torch.finfo(dtype)
    for length in 8, 197, 4096, 100_000, 1_000_000:
        places = 0, 1, -1, slice(length // 2), slice(length // 2, None), slice(0, None, 2)
        places += slice(1, None), slice(-1), slice(None)
        x = torch.randn(2, len(places), length, device="cuda").to(dtype)
        for row, place in enumerate(places):
            x[0, row, place], x[1, row, place] = limits.min, limits.max
        x = x.flatten(0, 1)
        with native_core.disabled():
            atens = tree_leaves(OPS[name](x))
        ours = tree_leaves(in_both(lambda x=x: OPS[name](x)))
        for our, their in zip(ours, atens, strict=True):
            spoilt = (their.isfinite() & ~our.isfinite()).reshape(len(x), -1).any(1)
            assert spoilt.nonzero().flatten().tolist() == [], length
