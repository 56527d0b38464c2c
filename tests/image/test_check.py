"""Each check accepts the CPU's result, and refuses it with one element changed."""

from pkgutil import resolve_name

import pytest
import torch

from native_ops_image.ops import OPS

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)
X, GRAD = torch.randn(2, 2, 3, 8, 8, generator=generator)
GRID = torch.randn(2, 8, 8, 2, generator=generator)

CALLS = [
    (aten.upsample_nearest2d, X, [13, 5]),
    (aten.upsample_nearest2d_backward, GRAD, [8, 8], [2, 3, 4, 16]),
    (aten._upsample_nearest_exact2d_backward, GRAD, [8, 8], [2, 3, 3, 5]),
    (aten.upsample_bicubic2d, X, [13, 5], False),
    (aten.upsample_bilinear2d_backward, GRAD, [8, 8], [2, 3, 3, 5], True),
    (aten.avg_pool2d, X, [3, 3]),
    (aten.max_pool2d_with_indices, X, [3, 3]),
    (aten._adaptive_avg_pool2d_backward, GRAD[..., :3, :3], X),
    (aten.reflection_pad2d, X, [1, 2, 3, 4]),
    (aten.grid_sampler_2d_backward, GRAD, X, GRID, 0, 0, False, [True, True]),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__name__)
def test_one_wrong_element_is_found(deterministic, call):
    op, *args = call
    verify = resolve_name(next(entry.check for entry in OPS if entry.name == op.__name__))
    result = op(*args)
    verify(result, op, *args)
    assert torch.are_deterministic_algorithms_enabled()
    last = result if torch.is_tensor(result) else result[-1]
    last.view(-1)[5] += 0.001 if last.is_floating_point() else 1
    with pytest.raises(AssertionError, match="1 results"):
        verify(result, op, *args)
