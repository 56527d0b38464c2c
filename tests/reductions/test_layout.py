import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from native_core.kit.axes import Axis
from native_ops_reductions.plan.layout import coalesce, normalise_dims, output_shape
from native_ops_reductions.spec import level


@st.composite
def views(draw):
    """A permuted and sliced view, whose elements are their own offsets, and dims to reduce."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=5))
    x = torch.arange(torch.Size(shape).numel()).view(shape)
    x = x[tuple(slice(None, None, draw(st.sampled_from([1, 1, 2]))) for _ in shape)]
    x = x.permute(draw(st.permutations(range(len(shape)))))
    return x, draw(st.frozensets(st.integers(0, len(shape) - 1), min_size=1))


def walk(axes):
    """The offset and the place of each iteration, in order."""
    for outermost_first in itertools.product(*(range(axis.size) for axis in reversed(axes))):
        steps = list(zip(reversed(outermost_first), axes, strict=True))
        yield sum(i * a.stride for i, a in steps), sum(i * a.out_stride for i, a in steps)


@given(views(), st.booleans())
def test_the_loops_visit_each_outputs_own_elements(view, indexed):
    x, dims = view
    layout = coalesce(x.shape, x.stride(), dims, indexed)
    kept = [d for d in range(x.dim()) if d not in dims]
    rows = x.permute(*kept, *sorted(dims)).reshape(layout.outputs, layout.count).tolist()

    assert sorted(place for _, place in walk(layout.kept)) == list(range(layout.outputs))
    for base, place in walk(layout.kept):
        visited = [base + offset for offset, _ in walk(layout.reduced)]
        assert visited == rows[place] if indexed else sorted(visited) == sorted(rows[place])
    assert output_shape(x.shape, dims, True) == x.sum(tuple(dims), True).shape
    assert output_shape(x.shape, dims, False) == x.sum(tuple(dims)).shape


def test_channels_last_statistics_are_one_pair_of_loops():
    layout = coalesce((8, 16, 5, 5), (400, 1, 80, 16), frozenset({0, 2, 3}), indexed=False)
    assert layout == ((Axis(16, (1, 1)),), (Axis(200, (16, 1)),))


def test_dims_are_wrapped_and_bad_ones_refused():
    assert normalise_dims([-1, 0], 3) == {0, 2}
    assert normalise_dims(0, 3) == {0}
    assert normalise_dims([], 2) == normalise_dims(None, 2) == {0, 1}
    assert [normalise_dims(bad, 3) for bad in (3, -4, [0, -3])] == [None] * 3


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplication_is_exact(size, i):
    loop = level(Axis(size, (1, 1)), 4)
    assert loop.magic < 2**32
    for n in (i, i - i % size, max(i - i % size - 1, 0), 2**31 - 1):
        assert (n + (n * loop.magic >> 32)) >> loop.shift == n // size
