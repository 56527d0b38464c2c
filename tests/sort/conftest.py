from typing import NamedTuple

import pytest
import torch


class Route(NamedTuple):
    """A way to lay out `rows` of `length` elements that an H100 gives to these kernels, in
    float32. Where that has `buckets`, the other dtypes have `onesweep`."""

    sort: str
    select: str
    rows: int
    length: int
    layout: str = "rows"

    def arrange(self, data):
        """A matrix whose rows are those of `data`, or whose columns are, and the dim along them."""
        if self.layout == "columns":
            return data.t().contiguous(), 0
        if self.layout == "unaligned":
            return data.new_empty(data.numel() + 1)[1:].view_as(data).copy_(data), 1
        if self.layout == "every other":
            return data.repeat_interleave(2, 1)[:, ::2], 1
        return data, 1


ROUTES = [
    Route("counted", "network", 301, 2),
    Route("counted", "network", 301, 13, "unaligned"),
    Route("counted", "network", 77, 32, "columns"),
    Route("held", "narrowing", 601, 197),
    Route("held", "narrowing", 300, 1001, "columns"),
    Route("held", "narrowing", 3, 4099, "every other"),
    Route("held", "narrowing", 140, 20_011, "unaligned"),
    Route("buckets", "bracket", 3, 70_001, "unaligned"),
    Route("buckets", "bracket", 3, 70_001, "columns"),
    Route("onesweep", "bracket", 1, 3_000_017),
    Route("buckets", "bracket", 50, 60_013, "columns"),
]


@pytest.fixture(params=ROUTES, ids=lambda route: "-".join(map(str, route)))
def route(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
