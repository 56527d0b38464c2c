"""Plans, which need no GPU. aten's rules for a result's layout are the same on the CPU."""

import pytest
import torch
from planning import plan_of

from native_core.kit.axes import Axis
from native_core.kit.dtypes import type_name
from native_core.kit.plan import Context, Plan, View
from native_cutedsl.device import H100
from native_cutedsl.primitives.tiles import Tiles
from native_ops_pointwise import tiling
from native_ops_pointwise.check import assert_same_numbers
from native_ops_pointwise.plan import arithmetic, copies, outputs
from native_ops_pointwise.spec import Recipe


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def layout_of(found):
    (output,) = found.outputs
    return tuple(output.shape), output.dtype, tuple(output.strides)


def test_arithmetic_is_laid_out_as_atens(draw):
    rng, taken = draw(0, "cpu"), 0
    for _ in range(1500):
        shape = [min(size, 7) for size in rng.shape()]
        a, b = (rng.broadcast(shape, torch.float32) for _ in range(2))
        found = arithmetic.arithmetic(Context("mul", H100, force=True), View.of(a), View.of(b))
        if isinstance(found, Plan):
            result, taken = a * b, taken + 1
            assert layout_of(found) == (result.shape, "float32", result.stride())
    assert taken > 1000


def test_a_product_with_a_number_is_laid_out_as_atens(draw):
    rng, taken = draw(2, "cpu"), 0
    for _ in range(1500):
        shape = [min(size, 7) for size in rng.shape()]
        x = rng.broadcast(shape, torch.float16).expand(shape)
        found = arithmetic.arithmetic(Context("mul", H100, force=True), View.of(x), 1.5)
        if isinstance(found, Plan):
            result, taken = x * 1.5, taken + 1
            assert layout_of(found) == (result.shape, "float16", result.stride())
    assert taken > 800


def test_a_cat_is_laid_out_as_atens(draw):
    rng, channels_last = draw(1, "cpu"), 0
    for _ in range(800):
        shape = [rng.choice([1, 2, 3]) for _ in range(rng.choice([2, 4, 4, 5]))]
        parts = [rng.tensor(shape, rng.dtype(torch.float16)) for _ in range(2)]
        if rng.random() < 0.5:
            parts = [part.movedim(1, -1).contiguous().movedim(-1, 1) for part in parts]
        dim = rng.randrange(len(shape))
        found = copies.cat(Context("cat", H100, force=True), list(map(View.of, parts)), dim)
        if isinstance(found, Plan):
            result = torch.cat(parts, dim)
            assert layout_of(found) == (result.shape, type_name(result.dtype), result.stride())
            channels_last += not result.is_contiguous()
    assert channels_last > 50


def test_dtypes_are_promoted_as_by_aten():
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (1,))]
    for a in tensors:
        for b in tensors:
            assert outputs.common_dtype(View.of(a), View.of(b)) == type_name((a * b).dtype)


@pytest.mark.parametrize(
    "call, kernel",
    [
        (lambda x: x * x[0], "vectors"),
        (lambda x: x[:, 8:] * 0.5, "vectors"),
        (lambda x: x.double(), "vectors"),
        (lambda x: x[:, 1:] + x[0, 1:], "elements"),
        (lambda x: x.t().contiguous(), "tiles"),
        (lambda x: x[:, :1] - x[0], "vectors"),
        (lambda x: x.view(-1, 8, 16).transpose(1, 2).contiguous(), "elements"),
        (lambda x: torch.cat([x[:, 64:], x[:, :64]], 1), "vectors"),
        (lambda x: torch.cat([x.t(), x]), "tiles vectors"),
        (lambda x: torch.cat(x.chunk(8, 1)[::-1], 1), "vectors"),
        (lambda x: torch.cat(x.view(-1, 8).split(1, 1)[1:], 1), "elements"),
    ],
)
def test_kernels(call, kernel):
    assert plan_of(call, meta(2048, 2048)).kernel == kernel


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda x: x[:8] * x[0], "too small"),
        (lambda x: x[:512].t().contiguous(), "too small"),
        (lambda x: torch.cat([x[:512].t()]), "too small"),
        (lambda x: x + x, "contiguous"),
        (lambda x: x.t() * x.t(), "contiguous"),
        (lambda x: torch.cat([x, x]), "contiguous"),
        (lambda x: torch.cat([x[:352].t(), x[:800].t()], 1), "a launch each"),
        (lambda x: torch.cat([meta(1 << 20, 9 + n)[:, :4] for n in range(5)], 1), "so many parts"),
        (
            lambda x: torch.cat(meta(9, 80, 30, 1, 3).expand(-1, -1, -1, 99, -1).chunk(2, 1), 1),
            "so many dims",
        ),
        (lambda x: torch.cat(x.tensor_split(5, 1), 1), "runs are short"),
        (lambda x: x / x.t(), "no kernel"),
        (lambda x: x * meta(2048, dtype=torch.float64), "no kernel"),
        (lambda x: torch.cat([x, x, meta(8, 2048, dtype=torch.half)]), "no kernel"),
        (lambda x: (y := meta(14, 410_027, dtype=torch.half)).view(-1, 14) * y.t(), "this short"),
        (lambda x: meta(2048, 2048, dtype=torch.float64).half(), "rounds float64"),
        (
            lambda x: meta(2048, 2048, dtype=torch.bfloat16).add_(meta(2048, dtype=torch.float64)),
            "rounds float64",
        ),
        (
            lambda x: meta(2048, 2048, dtype=torch.half).t() * meta(dtype=torch.float64),
            "rounds float64",
        ),
        (lambda x: x.t() * 2, "contiguous"),
        (lambda x: x[:, 8:] / 2, "not a floating-point tensor"),
        (lambda x: x * meta(2048, dtype=torch.int64), "not a floating-point tensor"),
        (lambda x: x.expand(1024, -1, -1) * x[0], "too many elements"),
        (lambda x: x.view(-1).unfold(0, 64, 32).copy_(x[0, :64]), "share memory"),
        (lambda x: x.view([4] * 11).permute(*range(10, -1, -1)).contiguous(), "too many dims"),
    ],
)
def test_declines(call, reason):
    assert reason in plan_of(call, meta(2048, 2048)).reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("call", [lambda x: x.contiguous(), lambda x: x.new_empty(x.shape) + x])
@pytest.mark.parametrize("length", [3, 4, 5, 6, 7])
def test_short_rows_are_reordered_only_in_vectors(call, length, dtype):
    found = plan_of(call, meta(700, 3000, length, dtype=dtype).transpose(0, 1))
    if length * dtype.itemsize == 16:
        assert found.kernel == "tiles"
    else:
        assert "short, unaligned rows" in found.reason


@pytest.mark.parametrize("length", [9, 12, 15])
def test_longer_unaligned_rows_are_reordered_by_a_copy_but_not_by_arithmetic(length):
    x = meta(700, 3000, length, dtype=torch.float16).transpose(0, 1)
    assert plan_of(lambda x: x.contiguous(), x).kernel == "tiles"
    assert "short, unaligned rows" in plan_of(lambda x: x.new_empty(x.shape) + x, x).reason


@pytest.mark.parametrize("length", [3, 7, 13, 29, 61, 301])
def test_a_tile_writes_unaligned_rows_in_stretches_of_128_places(length):
    recipe = Recipe("copy", ("int16",), "int16", "int16")
    dims = Axis(length, (1000, 1)), Axis(1000, (1, 500 * length)), Axis(500, (10**6, length))
    first, _, third = tiling.choose_tile(recipe, Tiles(dims, ()))
    assert first + third == 7


def test_the_check_tells_zeros_apart_but_not_nans():
    x = torch.tensor([0.0, torch.nan])
    assert_same_numbers(x, torch.tensor([0.0, -torch.nan]))
    for wrong in [-0.0, torch.nan], [0.0, torch.inf]:
        with pytest.raises(AssertionError, match="differ from aten's"):
            assert_same_numbers(torch.tensor(wrong), x)
