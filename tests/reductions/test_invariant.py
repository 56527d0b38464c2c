"""The plans of the batch-invariant mode. tests/test_batch_invariance.py runs them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from native_core.kit.common import specs_of
from native_core.kit.plan import Context, View
from native_cutedsl.device import A100, B200, H100
from native_ops_reductions.plan.reduction import reduction
from native_ops_reductions.spec import COMBINE_THREADS, COMBINE_UNROLL, Grid
from native_ops_reductions.variants import variants

SIZES = st.builds(lambda bits, part: 1 + int(2**bits * part), st.integers(0, 24), st.floats(1, 2))


def at(op, device=H100):
    return Context(op, device, force=True, invariant=True)


def layouts(rows, n, dtype, align=16):
    strides = (n, 1), (n + 3, 1), (1, rows), (2 * n, 2)
    return [View((rows, n), pair, dtype, align) for pair in strides]


@given(SIZES, SIZES, st.sampled_from(["float32", "float16", "float64"]), st.sampled_from([8, 16]))
def test_the_length_alone_fixes_the_order(n, rows, dtype, align):
    orders = set()
    for x in *layouts(1, n, dtype), *layouts(rows, n, dtype, align):
        (launch,) = reduction(at("sum"), x, 1).launches
        grid = Grid(*launch.arguments[-1][: len(Grid._fields)])
        orders.add((launch.spec.recipe, launch.spec.tile, grid.splits << grid.lane_bits))
        assert 1 << grid.lane_bits <= grid.threads <= 512
        assert grid.splits <= min(
            COMBINE_UNROLL << grid.combine_bits, COMBINE_UNROLL * COMBINE_THREADS
        )
    assert len(orders) == 1


@pytest.mark.parametrize("op, dtype", [("amax", "float32"), ("sum", "int32"), ("argmax", "int8")])
def test_exact_ops_keep_their_kernels(op, dtype):
    x = View((64, 4096), (4096, 1), dtype)
    assert reduction(at(op), x, 1) == reduction(Context(op, H100, force=True), x, 1)


def specs(op, device):
    shapes = (4096, 49), (64, 4096), (4, 1 << 20)
    views = [x for shape in shapes for x in layouts(*shape, "bfloat16")]
    return {spec for x in views for spec in specs_of(reduction(at(op, device), x, 1))}


def test_warming_everything_covers_them():
    assert specs("var", H100) <= set(variants(at("var")))


@pytest.mark.compiles
@pytest.mark.parametrize("device, op", [(A100, "logsumexp"), (H100, "var"), (B200, "sum")])
def test_they_compile(assert_compiles, device, op):
    assert_compiles(specs(op, device), device.arch)
