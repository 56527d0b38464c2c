"""The seeded calls of benchmarks/random_indexing.py, under the ops' checks and against the CPU."""

import random
from functools import partial

import pytest
import torch
from random_calls import FAMILIES

import native_core
from native_core.kit.replaying import assert_same_bits, in_gate
from native_core.plugin import settings
from native_core.runtime import compiling

pytestmark = pytest.mark.gpu

MOST_ELEMENTS = 1 << 21


def small_cases(family, seed):
    rng = random.Random(f"{family}{seed}")
    for case in (FAMILIES[family](rng) for _ in range(70)):
        call, x = case.prepare("meta")
        given = [value for value in (x, *call.keywords.values()) if torch.is_tensor(value)]
        if max(tensor.numel() for tensor in given) < MOST_ELEMENTS:
            yield case


def on_the_cpu(call, x):
    """In float64, where that changes a sum. Anything else survives the round trip."""

    def moved(value):
        if not torch.is_tensor(value):
            return value
        return value.to("cpu", torch.float64 if value.is_floating_point() else None, copy=True)

    return call.func(moved(x), **torch.utils._pytree.tree_map(moved, call.keywords))


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["gather", "scatter"])
def test_sweep(force, monkeypatch, request, family, seed, is_deterministic):
    taken, cases = 0, list(small_cases(family, 2 * seed + is_deterministic))
    for case in cases:
        with native_core.disabled():
            call, x = case.prepare("cuda")
        if is_deterministic:
            request.getfixturevalue("deterministic")
        start, results = x.clone(), []

        def run(call=call, x=x, start=start):
            result = call(x if family == "gather" or not all(x.stride()) else x.copy_(start))
            return result.clone() if result is x else result

        with monkeypatch.context() as patch, compiling.wait_for_optional():
            patch.setattr(settings, "check", True)
            records = native_core.explain(lambda run=run, results=results: results.append(run()))
        assert not [r for r in records if "raised" in str(r.reason)], case.name
        if not (records and records[-1].kernel):
            continue
        taken += 1
        if family == "scatter" and records[-1].kernel in ("pieces", "staged"):
            in_gate(run)  # any of several writes may win
            continue
        assert_same_bits(in_gate(run), results[0])
        if "bag" not in case.call and results[0].numel() < MOST_ELEMENTS:
            expected = on_the_cpu(call, start).to(x.dtype)
            assert_close = partial(
                torch.testing.assert_close, msg=lambda m, c=case: f"{c.name}: {m}"
            )
            assert_close(results[0].cpu(), expected)
    assert taken > 0.8 * len(cases) > 15
