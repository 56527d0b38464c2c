"""The seeded calls of benchmarks/random_images.py, under the ops' checks and against the CPU."""

import random
from functools import partial
from itertools import product

import pytest
import torch
from random_images import random_image_call

import native_core
from native_core.kit.common import plans_of, specs_of
from native_core.kit.replaying import in_python
from native_cutedsl.device import H100

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


def on_the_cpu(call, x):
    def moved(value):
        if not torch.is_tensor(value):
            return value
        return value.to("cpu", torch.float64 if value.is_floating_point() else None).contiguous()

    return call.func(moved(x), **torch.utils._pytree.tree_map(moved, call.keywords))


def layouts(results):
    return [
        (t.dtype, t.stride()) for t in torch.utils._pytree.tree_leaves(results) if t is not None
    ]


@pytest.mark.parametrize("seed", range(12))
def test_sweep(ours, monkeypatch, seed):
    monkeypatch.setattr("random_shapes.MOST_ELEMENTS", 1 << (14, 18, 21)[seed % 3])
    rng, taken = random.Random(seed), 0
    for case in (random_image_call(rng) for _ in range(80)):
        with native_core.disabled():
            call, x = case.prepare(DEVICE)
        if not specs_of(*plans_of(*case.prepare("meta"), "cutedsl", H100, force=True)):
            continue
        taken += 1
        try:
            result = ours(call, x)
            with native_core.disabled():
                assert layouts(result) == layouts(call(x))
            # In these, another rounding of a coordinate does not choose another pixel.
            if "nearest" not in case.call and "grid" not in case.call:
                found, expected = (
                    torch.utils._pytree.tree_leaves(each)[0]
                    for each in (result, on_the_cpu(call, x))
                )
                # A float32 coordinate is off by more, the longer its dim is.
                drift = 4e-7 * max(*x.shape[2:], *found.shape[2:]) * ("upsample" in case.call)
                error = (4 * torch.finfo(x.dtype).eps + drift) * max(expected.abs().max(), 4)
                assert (found.cpu() - expected).abs().max() <= 2 * error
        except AssertionError as error:
            raise AssertionError(f"{case.name}: {error}") from error
    assert taken > 70


@pytest.mark.parametrize("rank", [2, 3])
def test_layouts_where_a_dim_of_one_makes_them_ambiguous(force, rank):
    """Each op's result, and that of its gradient."""
    aten, one, wrong = torch.ops.aten, [1] * rank, []
    linear = {2: "bilinear", 3: "trilinear"}[rank]
    for samples, channels, side, result_side, is_last in product(
        (1, 2), (1, 4), (1, 3), (1, 2), (0, 1)
    ):
        x = torch.randn(samples, *[side] * rank, channels, device=DEVICE).movedim(-1, 1)
        x = x if is_last else x.new_empty(x.shape).copy_(x)
        size, window = [result_side] * rank, [max(side - result_side + 1, 1)] * rank
        sides, options = [result_side - 1] * 2 * rank, (window, one, [0] * rank)
        for name, arguments, backward in (
            (f"upsample_nearest{rank}d", [size], [size, x.shape]),
            (f"upsample_{linear}{rank}d", [size, False], [size, x.shape, False]),
            *[("upsample_bicubic2d", [size, False], [size, x.shape, False])] * (rank == 2),
            (f"avg_pool{rank}d", options, [x, *options, False, True, None]),
            (f"max_pool{rank}d_with_indices", options, [x, *options, one, False]),
            (f"_adaptive_avg_pool{rank}d", [size], [x]),
            (f"adaptive_max_pool{rank}d", [size], [x]),
            (f"replication_pad{rank}d", [sides], [x, sides]),
        ):
            forward = partial(getattr(aten, name), x, *arguments)
            result, *indices = torch.utils._pytree.tree_leaves(forward())
            gradient = partial(getattr(aten, f"{name}_backward"), result, *backward, *indices)
            for call in forward, gradient:
                found = layouts(in_python(call))
                with native_core.disabled():
                    if found != (expected := layouts(call())):
                        wrong.append(f"{call.func} {x.shape} {x.stride()} {size}: {expected}")
    assert not wrong, "\n".join(wrong)
