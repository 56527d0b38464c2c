"""Masks, comparisons, strided activations and short rows, on the GPU."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import native_core
from native_core.kit.conformance import Conformance
from native_core.kit.replaying import in_both
from native_core.plugin import Workload
from native_ops_pointwise.ops import OPS
from native_ops_pointwise.plan import arithmetic

pytestmark = pytest.mark.gpu

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
_HALF = "x = like(len(x), 16 * x.shape[1])[:, : 8 * x.shape[1]]"


class TestMasks(Conformance):
    ops = OPS
    samples = [
        Workload("fill", (70, 64), "bfloat16", "x.masked_fill(m, -2.5)", setup="m = x[:, :1] > 0"),
        Workload("where", (70, 33), "float32", "x.where(m, s)", setup="m = x > 0; s = like(1)[0]"),
        Workload("compare", (70, 64), "float16", "x >= k", setup="k = like(len(x), 1)"),
        Workload("neg", (70, 8), "float32", "-x", setup=_HALF),
        Workload("silu", (70, 8), "bfloat16", "F.silu(x)", setup=_HALF),
        Workload(
            "gelu", (70, 8), "float16", "aten.gelu_backward(x, x, approximate='tanh')", setup=_HALF
        ),
        Workload("short", (700,), "float32", "torch.cat([x, x, x], 1)", setup="x = x[:, None]"),
    ]
    errors = [
        Workload("", (4, 8), "float16", call, setup="m = x[0] > 0")
        for call in (
            "x.masked_fill(m, -1e9)",
            "x.masked_fill(m, 1j)",
            "x.masked_fill(m, 0.1)",
            "x.masked_fill(m.byte(), 0)",
            "x.masked_fill(m[:3], 0)",
            "x.masked_fill(m.cpu(), 0)",
            "x[:1].masked_fill_(m.expand(4, 8), 0)",
            "torch.where(m.half(), x, x)",
            "torch.where(m, x, x[:3])",
            "torch.where(m, x, x.double())",
            "torch.where(m, x, torch.tensor(1.0))",
            "x < x[0].float()",
            "x < x[:3]",
            "-m",
            "F.gelu(x[:, :4], approximate='other')",
        )
    ]
    opinfo = ["masked_fill", "where", "lt", "ge", "ne", "neg"]


def many_numbers(dtype):
    """Every half-precision number, or a million float32 ones of every magnitude. With gaps."""
    if dtype == torch.float32:
        bits = torch.randint(-(2**31), 2**31, [1 << 19], device="cuda").int()
        numbers = torch.cat([bits.view(dtype), 3 * torch.randn(1 << 19, device="cuda")])
    else:
        numbers = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    return numbers.view(-1, 64).repeat(1, 2)[:, :64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_activations_have_atens_bits(ours, dtype, name):
    x, options = many_numbers(dtype), {"approximate": "tanh"} if name == "gelu" else {}
    ours(torch.neg, x)
    ours(getattr(aten, name), x, **options)
    ours(getattr(aten, f"{name}_backward"), torch.randn_like(x), x, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_exact_gelu_is_taken_only_where_it_has_atens_bits(force, dtype, monkeypatch):
    """Elsewhere it is made to run, and must come as near as another `erf` can."""
    x, is_shared = many_numbers(dtype), arithmetic.shares_our_erf()
    assert is_shared or "another erf" in native_core.explain(F.gelu, x[1:])[0].reason
    monkeypatch.setattr(arithmetic, "shares_our_erf", lambda: True)
    rtol, atol = (0, 0) if is_shared else (2 * torch.finfo(dtype).eps, 5e-7)
    for call in partial(F.gelu, x), partial(aten.gelu_backward, torch.rand_like(x), x):
        with native_core.disabled():
            expected = call()
        torch.testing.assert_close(in_both(call), expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_of_special_numbers(ours, dtype, name):
    tiny = torch.finfo(dtype).tiny / 4
    numbers = [0.0, -0.0, tiny, 1, -1, math.inf, -math.inf, math.nan]
    numbers = torch.tensor(numbers, dtype=dtype, device="cuda")
    ours(getattr(torch, name), numbers[:, None], numbers)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_byte_but_zero_is_true_and_any_value_fills(ours, dtype):
    x = torch.randn(256, 256, device="cuda").to(dtype)
    mask = torch.arange(256, device="cuda").byte().view(torch.bool)
    for value in 0, -0.0, True, -7, 1e4, -math.inf, torch.finfo(dtype).min:
        ours(x.masked_fill, mask, value)
        ours(x.masked_fill, mask[:, None], value)
