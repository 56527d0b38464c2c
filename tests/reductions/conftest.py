from typing import Any, NamedTuple

import pytest
import torch

import native_core
from native_core.kit.replaying import in_both
from native_ops_reductions.check import check_call


class Route(NamedTuple):
    """A way to lay out `outputs` reductions of `count` elements that an H100 gives to `kernel`."""

    kernel: str
    outputs: int
    count: int
    layout: str = "rows"

    def arrange(self, data: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """A tensor and its dims to reduce, such that output i reduces `data[i]`."""
        if self.layout == "columns":
            return data.t().contiguous(), 0
        if self.layout == "unaligned":
            return data.new_empty(data.numel() + 1)[1:].view_as(data).copy_(data), 1
        if self.layout == "every other":
            return data.repeat_interleave(2, 1)[:, ::2], 1
        if self.layout == "last token":
            return data[:, None].repeat(1, 3, 1)[:, -1, :], 1
        if self.layout == "segments":
            return data.view(self.outputs, 5, -1).transpose(0, 1).contiguous(), (0, 2)
        return data, 1


ROUTES = [
    Route("short", 301, 16),
    Route("short", 301, 8, "last token"),
    Route("staged", 1501, 3),
    Route("staged", 301, 49, "unaligned"),
    Route("rows", 70, 1027, "unaligned"),
    Route("rows", 300, 9001, "last token"),
    Route("rows", 70, 333, "every other"),
    Route("rows", 70, 5 * 56, "segments"),
    Route("rows+cluster", 9, 100_001),
    Route("rows+split", 9, 600_001),
    Route("columns", 1024, 21, "columns"),
    Route("columns", 77, 203, "columns"),
    Route("columns+split", 24, 40003, "columns"),
]


@pytest.fixture(params=ROUTES, ids=lambda route: "-".join(map(str, route)))
def route(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def function_of():
    return lambda op: torch.linalg.vector_norm if "norm" in op else getattr(torch, op)


@pytest.fixture
def ours(force):
    """`call(x)`, having asserted that it keeps the promise, and that our kernel computed it,
    with the same bits from Python and from the gate."""

    def run(call, x):
        result = in_both(lambda: call(x))
        with native_core.cutedsl.disabled():
            check_call(call, x, result)
        return result

    return run
