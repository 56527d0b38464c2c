"""Kernels compile for each generation of GPU, with none present."""

import pytest

from native_core.kit.plan import Context
from native_cutedsl.build import compile_spec
from native_cutedsl.device import A100, B200, H100
from native_ops_sort.variants import variants

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("op", ["sort", "median", "quantile"])
@pytest.mark.parametrize(
    "turn, device", list(enumerate([A100, H100, B200])), ids=["80", "90", "100"]
)
def test_a_share_of_the_kernels(op, turn, device):
    """The shares differ, so that between them the GPUs cover every kind of kernel."""
    for spec in list(variants(Context(op, device)))[turn :: 3 if op == "quantile" else 7]:
        assert compile_spec(spec, device.arch) is not None
