"""Inputs on which other libraries, or aten, went wrong. `ours` also runs each op's check."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import native_core
from native_core.kit.replaying import assert_same_bits, in_both

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
aten, INF, NAN = torch.ops.aten, float("inf"), float("nan")
LAYOUTS = pytest.mark.parametrize("is_last", [False, True], ids=["contiguous", "channels-last"])


def normal(*shape, dtype=torch.float32, is_last=False):
    x = torch.randn(shape).to(DEVICE, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x


def stock(call, *args, **kwargs):
    with native_core.disabled():
        return call(*args, **kwargs)


@LAYOUTS
@pytest.mark.parametrize("mode", ["upsample_nearest2d", "_upsample_nearest_exact2d"])
@pytest.mark.parametrize(
    "inputs, outputs, factors",
    [((45, 18), (14, 24), []), ((7, 11), (10, 16), [1.5, 1.5]), ((14, 41), (46, 2), [])],
)
def test_a_nearest_gradient_goes_where_the_value_came_from(
    ours, is_last, mode, inputs, outputs, factors
):
    numbered = torch.arange(inputs[0] * inputs[1], device=DEVICE).float().view(1, 1, *inputs)
    read = ours(getattr(aten, mode), numbered, outputs, *factors).flatten().long().cpu()
    grad = normal(2, 4, *outputs, is_last=is_last).round()
    found = ours(getattr(aten, f"{mode}_backward"), grad, outputs, (2, 4, *inputs), *factors)
    expected = torch.zeros(2, 4, numbered.numel()).index_add(2, read, grad.flatten(2).cpu())
    assert torch.equal(found.flatten(2).cpu(), expected)


@pytest.mark.parametrize("aligns", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_coordinates_are_rounded_as_atens(ours, mode, aligns):
    """So far along a row, another rounding moves a weight by a thousandth."""
    resize = partial(F.interpolate, size=(3, 77777), mode=mode, align_corners=aligns)
    x = normal(1, 4, 2, 30011)
    torch.testing.assert_close(ours(resize, x), stock(resize, x), atol=1e-5, rtol=0)


@LAYOUTS
@pytest.mark.parametrize("dtype, side", [(torch.float16, 128), (torch.bfloat16, 512)], ids=str)
def test_a_half_gradient_does_not_saturate(ours, is_last, dtype, side):
    grad = normal(1, 8, side, side, dtype=dtype, is_last=is_last).fill_(1)
    for op, options in (
        (aten.upsample_bilinear2d_backward, [False]),
        (aten.upsample_nearest2d_backward, []),
    ):
        assert (ours(op, grad, [side, side], [1, 8, 1, 1], *options) == side * side).all()


@LAYOUTS
def test_a_mask_of_ones_stays_one(ours, is_last):
    """Or `binary_cross_entropy` of it would assert, and `== 1` would miss."""
    x, cube = normal(1, 4, 37, 29, is_last=is_last), normal(1, 4, 7, 9, 5, is_last=is_last)
    assert (ours(F.interpolate, x.fill_(1), (100, 77), mode="bilinear") == 1).all()
    assert (ours(F.interpolate, cube.fill_(1), (17, 13, 23), mode="trilinear") == 1).all()
    for dtype in torch.float32, torch.bfloat16:
        assert (ours(F.avg_pool2d, x.to(dtype), 7, 1, 3, count_include_pad=False) == 1).all()
        assert (ours(F.adaptive_avg_pool2d, x.to(dtype), (3, 6)) == 1).all()


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_special_values(ours, is_last, dtype):
    x = normal(2, 8, 9, 12, dtype=dtype, is_last=is_last)
    x[0, :, 2, 3], x[0, :, 8, 11], x[1, :, 4, 0], x[1, :, 0] = INF, -INF, NAN, -0.0
    x[1, :, 7] = torch.finfo(dtype).tiny / 4
    for mode in "nearest", "bilinear", "bicubic":
        for size in (9, 12), (9, 24), (17, 23):
            found, expected = (
                ours(F.interpolate, x, size, mode=mode),
                stock(F.interpolate, x, size, mode=mode),
            )
            assert torch.equal(found.isfinite(), expected.isfinite())
    ours(F.pad, x, [2, 1, 0, 3], "reflect"), ours(F.avg_pool2d, x, 3, 2, 1)
    ours(aten.upsample_bilinear2d_backward, x, [9, 12], [2, 8, 4, 5], False)


@LAYOUTS
@pytest.mark.parametrize("rounds_up", [False, True])
@pytest.mark.parametrize("options", [(3, 2, 1, 1), (2, 2, 1, 1), (3, 1, 1, 2), (1, 3, 0, 1)])
def test_the_first_tie_and_the_last_nan_win(ours, is_last, options, rounds_up):
    x = normal(3, 6, 11, 9, is_last=is_last).round()
    x[0], x[1, :, 2:5, 3:7] = -INF, NAN
    values, indices = ours(aten.max_pool2d_with_indices, x, *options, rounds_up)
    expected = aten.max_pool2d_with_indices(x.cpu().contiguous(), *options, rounds_up)
    torch.testing.assert_close(
        (values.cpu(), indices.cpu()), expected, atol=0, rtol=0, equal_nan=True
    )
    arguments = torch.randn_like(values), x, *options, rounds_up, indices
    backward = aten.max_pool2d_with_indices_backward
    assert torch.equal(ours(backward, *arguments), stock(backward, *arguments))


@pytest.mark.parametrize("counts_padding", [False, True])
def test_a_padded_channels_last_average_has_the_contiguous_gradient(ours, counts_padding):
    x, grad = normal(2, 8, 10, 10, is_last=True), normal(2, 8, 6, 6, is_last=True)
    options = 3, 2, 1, True, counts_padding, None
    expected = aten.avg_pool2d_backward(grad.cpu().contiguous(), x.cpu().contiguous(), *options)
    torch.testing.assert_close(ours(aten.avg_pool2d_backward, grad, x, *options).cpu(), expected)


def test_more_than_65535_planes(ours):
    x = normal(35000, 2, 3, 3)
    assert torch.equal(
        ours(aten.reflection_pad2d, x[None, :, 0], [1] * 4)[0].cpu(),
        F.pad(x[:, 0].cpu(), [1] * 4, "reflect"),
    )
    found = in_both(partial(F.interpolate, x, scale_factor=2, mode="bilinear"))
    torch.testing.assert_close(found.cpu(), F.interpolate(x.cpu(), scale_factor=2, mode="bilinear"))


@LAYOUTS
def test_offsets_past_32_bits(force, is_last):
    x = normal(33, 64, 32, 32, dtype=torch.bfloat16, is_last=is_last).round()
    resize = partial(F.interpolate, scale_factor=32)
    resize(x[:1])  # so that the gate needs no third result in memory
    large = resize(x)
    assert large.numel() > 2**31 and native_core.explain(F.avg_pool2d, large, 32)[0].kernel
    assert torch.equal(large[-1:], stock(resize, x[-1:]))
    assert torch.equal(in_both(partial(F.avg_pool2d, large, 32)), x)
    assert torch.equal(in_both(partial(F.max_pool2d, large, 2, 32)), x)


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sample_does_not_depend_on_its_batch(is_last, dtype):
    """With the default settings, and so whoever takes each call."""
    x = normal(300, 32, 24, 24, dtype=dtype, is_last=is_last)
    grid = normal(1, 40, 40, 2, dtype=dtype).expand(300, -1, -1, -1)
    for call in (
        partial(F.interpolate, size=(50, 41), mode="bilinear"),
        partial(F.interpolate, size=(50, 41)),
        partial(F.avg_pool2d, kernel_size=3, stride=1),
        partial(F.adaptive_avg_pool2d, output_size=(1, 2)),
        lambda x: aten.upsample_nearest2d_backward(x, [24, 24], [len(x), 32, 7, 5]),
        lambda x: F.grid_sample(x, grid[: len(x)], align_corners=False),
    ):
        assert_same_bits(call(x[:1]), call(x)[:1], strides=False)
    assert native_core.explain(F.interpolate, x, (50, 41), mode="bilinear")[0].kernel


def test_the_layout_does_not_change_a_sum(ours):
    x = normal(2, 8, 9, 10, 12)
    last = x.contiguous(memory_format=torch.channels_last_3d)
    resize = partial(F.interpolate, size=(13, 7, 30), mode="trilinear")
    assert torch.equal(ours(resize, x), ours(resize, last))


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("padding", range(3), ids=["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", range(2), ids=["bilinear", "nearest"])
@pytest.mark.parametrize("aligns", [False, True])
def test_grid_sample_follows_aten(ours, channels, padding, mode, aligns):
    """With points on pixels and borders, far outside, and not finite."""
    x, grid, grad = normal(2, channels, 5, 9), normal(2, 20, 30, 2), normal(2, channels, 20, 30)
    grid[:, 0] = (4 * grid[:, 0]).round() / 4
    grid[0, 1, :3, 0] = grid.new_tensor([NAN, INF, -INF])
    if padding != 2:  # where the place after so many reflections is anyone's guess
        grid[0, 2, :3, 1] = grid.new_tensor([1e30, -3e9, 2.0**31])
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-5)
    arguments = x, grid, mode, padding, aligns
    close(ours(aten.grid_sampler_2d, *arguments), stock(aten.grid_sampler_2d, *arguments))
    backward = partial(aten.grid_sampler_2d_backward, grad, *arguments)
    for mask in [True, True], [False, True]:
        close(ours(backward, mask), stock(backward, mask))


def test_a_point_on_the_border_has_no_gradient(ours):
    x, grid = normal(1, 4, 5, 5), torch.tensor([[[[-1.0, 1.0], [1.0, -1.0]]]], device=DEVICE)
    _, gradient = ours(
        aten.grid_sampler_2d_backward, normal(1, 4, 1, 2), x, grid, 0, 1, True, [True] * 2
    )
    assert not gradient.any()


@pytest.mark.parametrize("points", [31, 32, 1000, 70001])
def test_every_point_in_one_cell(ours, points):
    x, grid = normal(2, 8, 3, 3, dtype=torch.float16), torch.full((2, 1, points, 2), 0.5)
    grad = x.new_ones(2, 8, 1, points)
    found, _ = ours(aten.grid_sampler_2d_backward, grad, x, grid.to(x), 0, 0, True, [True] * 2)
    assert (found[..., 1:, 1:] == x.new_tensor(points / 4)).all() and not found[..., 0].any()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs cuDNN")
def test_cudnns_ops(ours):
    x, grid, grad = normal(2, 8, 15, 9), normal(2, 20, 30, 2), normal(2, 8, 20, 30)
    assert native_core.explain(F.grid_sample, x, grid, align_corners=True)[0].op.startswith("cudnn")
    ours(F.grid_sample, x, grid, align_corners=True)
    ours(aten.cudnn_grid_sampler_backward, x, grid, grad)


def test_no_gradient_raises_in_deterministic_mode(deterministic):
    """With the default settings, on calls of any size."""

    def gradients(x, grid):
        cube = x[None]
        results = (
            *(F.interpolate(x, 13, mode=mode) for mode in ("bilinear", "bicubic", "area")),
            *(F.pad(x, [2] * 4, mode) for mode in ("reflect", "replicate")),
            *(F.grid_sample(x, grid, align_corners=aligns) for aligns in (False, True)),
            *(pool(cube, 2, 1) for pool in (F.avg_pool3d, F.max_pool3d)),
            *(pool(cube, 2) for pool in (F.adaptive_avg_pool3d, F.adaptive_max_pool3d)),
            F.adaptive_max_pool2d(x, 4),
        )
        return torch.autograd.grad(sum(result.sin().sum() for result in results), [x, grid])

    inputs = [normal(2, 3, 7, 9).requires_grad_(), normal(2, 30, 30, 2).requires_grad_()]
    assert_same_bits(gradients(*inputs), found := gradients(*inputs))
    expected = gradients(*(each.detach().cpu().double().requires_grad_() for each in inputs))
    torch.testing.assert_close(
        [t.cpu().double() for t in found], list(expected), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_teams_pool_large_windows(ours, dtype, is_last):
    """Ties, NaNs and planes of -inf, in windows that are ragged, padded and dilated."""
    x = torch.randint(3, (2, 5, 6, 41, 1100), device="cuda").to(dtype)
    x[0, 0], x[0, 1, :, ::7, ::9] = -torch.inf, torch.nan
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x
    for call in (
        partial(aten.adaptive_max_pool3d, x, [2, 1, 3]),
        partial(aten.max_pool2d_with_indices, x[:, :, 0], [9, 11], [7, 30], [4, 2], [2, 3], True),
        partial(aten._adaptive_avg_pool3d, x[:, 1:4], [1, 2, 7]),
        partial(aten.avg_pool2d, x[:, :, 1], [3, 300], [2, 250], [1, 99], True, False),
    ):
        assert native_core.explain(call)[0].kernel == "teams"
        ours(call)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("spread", [0.01, 0.6, 3.0])
@pytest.mark.parametrize("points", [(5, 9), (37, 41)], ids=str)
def test_the_gradient_of_a_few_cells_with_many_points(ours, channels, spread, points):
    """Cells are empty, or span several chunks of the list, and some points are outside."""
    x, grid = normal(3, channels, 4, 5), spread * normal(3, *points, 2)
    ours(
        aten.grid_sampler_2d_backward,
        normal(3, channels, *points),
        x,
        grid,
        0,
        0,
        False,
        [True] * 2,
    )
