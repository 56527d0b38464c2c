"""The gate replays a call with a new `eps`, `q`, correction or order, and passes that value on."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import native_core
from native_core.kit.replaying import assert_same_bits, in_python, replays

pytestmark = pytest.mark.gpu

CALLS = {
    "layer_norm": lambda x, eps: functional.layer_norm(x, [1024], eps=eps),
    "rms_norm": lambda x, eps: functional.rms_norm(x, [1024], eps=eps),
    "group_norm": lambda x, eps: functional.group_norm(x.view(8, 32, 1024), 8, eps=eps),
    "quantile": lambda x, q: x.quantile(q, 1),
    "nanquantile": lambda x, q: x.nanquantile(q, 1),
    "var": lambda x, share: x.var(1, correction=100 * share),
    "vector_norm": lambda x, share: torch.linalg.vector_norm(x, 2 + share, 1),
}


@pytest.mark.parametrize("name", list(CALLS))
def test_each_value_reaches_the_kernel(force, name):
    x = torch.randn(256, 1024, device="cuda")
    calls = [partial(CALLS[name], x, value) for value in (0.125, 0.3, 0.55, 0.9)]
    with native_core.disabled():
        expected = [call() for call in calls]
    from_python = list(map(in_python, calls))
    torch.testing.assert_close(from_python, expected, rtol=1e-4, atol=1e-4)

    calls[0]()
    before, from_gate = replays(), [call() for call in calls[1:]]
    assert replays() == before + 3
    assert_same_bits(from_gate, from_python[1:])
