"""The seeded calls of benchmarks/random_images.py, under the ops' checks and against the CPU."""

import random

import pytest
import torch
from random_images import random_image_call

import native_core
from native_core.kit.common import plans_of, specs_of
from native_cutedsl.device import H100

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


def on_the_cpu(call, x):
    def moved(value):
        if not torch.is_tensor(value):
            return value
        return value.to("cpu", torch.float64 if value.is_floating_point() else None).contiguous()

    return call.func(moved(x), **torch.utils._pytree.tree_map(moved, call.keywords))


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
