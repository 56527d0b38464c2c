"""The seeded calls of benchmarks/random_calls.py, each under the check of its op."""

import random

import pytest
from random_calls import FAMILIES, runs_on_aten

import native_core

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", ["softmax", "norm", "batchnorm", "sort", "select", "scan"])
def test_sweep(ours, family, seed):
    rng = random.Random(f"{family}{seed}")
    cases = (FAMILIES[family](rng) for _ in range(60))
    small = [case for case in cases if case.make_input("meta").numel() < 1 << 22]
    assert len(small) > 20
    for case in filter(runs_on_aten, small):
        with native_core.disabled():
            call, x = case.prepare("cuda")
        ours(call, x)
