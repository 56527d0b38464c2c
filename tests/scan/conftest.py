from typing import NamedTuple

import pytest
import torch


class Route(NamedTuple):
    """A way to lay out `rows` of `length` elements that an H100 gives to this kernel."""

    kernel: str
    rows: int
    length: int
    layout: str = "rows"

    def arrange(self, data):
        """A matrix whose rows are those of `data`, or whose columns are, and the dim along them."""
        if self.layout == "columns":
            return data.t().contiguous(), 0
        if self.layout == "unaligned":
            return data.new_empty(data.numel() + 1)[1:].view_as(data).copy_(data), 1
        if self.layout == "transposed":
            return data.t().contiguous().t(), 1
        return data, 1


ROUTES = [
    Route("single", 1301, 3),
    Route("across", 1312, 7, "columns"),
    Route("along", 301, 48),
    Route("single", 77, 197, "transposed"),
    Route("along", 9, 4000),
    Route("single+chain", 5, 70_001, "unaligned"),
    Route("along+chain", 3, 1_000_000),
    Route("along+chain", 1, 5 * 4096 + 3),
    Route("across+chain", 80, 9001, "columns"),
    Route("single+chain", 10, 200_003, "columns"),
]


@pytest.fixture(params=ROUTES, ids=lambda route: "-".join(map(str, route)))
def route(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
