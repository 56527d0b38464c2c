from typing import NamedTuple

import pytest
import torch

import native_core

aten = torch.ops.aten


class Route(NamedTuple):
    """A way to lay out `rows` of `length` elements that an H100 gives to `kernel`."""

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
        if self.layout == "last token":
            return data[:, None].repeat(1, 3, 1)[:, -1, :], 1
        return data, 1


ROWS = [
    Route("rows", 301, 96),
    Route("rows", 1501, 3),
    Route("rows", 301, 96, "unaligned"),
    Route("rows", 2001, 28),
    Route("rows", 2001, 28, "unaligned"),
    Route("rows", 2001, 23, "last token"),
    Route("rows", 9001, 49, "unaligned"),
    Route("rows", 301, 197, "last token"),
    Route("rows", 140, 4096, "last token"),
    Route("rows", 140, 1027, "unaligned"),
    Route("rows+cluster", 9, 50_257),
    Route("rows+cluster", 9, 50_260),
    Route("rows+cluster", 9, 65_536),
    Route("rows+cluster", 3, 300_000, "unaligned"),
    Route("rows+split", 3, 1_000_001, "unaligned"),
    Route("rows+split", 1, 9_000_000),
]
COLUMNS = [
    Route("columns", 51_200, 21, "columns"),
    Route("columns", 1001, 3, "columns"),
    Route("columns", 20_001, 203, "columns"),
    Route("columns+split", 28, 40_003, "columns"),
    Route("columns+split", 3, 40_003, "columns"),
]


def _name(route):
    return "-".join(map(str, route))


@pytest.fixture(params=ROWS, ids=_name)
def row_route(request):
    return request.param


@pytest.fixture(params=ROWS + COLUMNS, ids=_name)
def route(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Norm(NamedTuple):
    """One of the three norms of a matrix's rows. A group norm has `channels` in each."""

    kind: str

    def parameters(self, x):
        size = self.channels(x) if self.kind == "group" else x.shape[1]
        return torch.randn(2, size, device=x.device).to(x.dtype).unbind()

    def channels(self, x):
        return next(count for count in (8, 7, 3, 1) if x.shape[1] % count == 0)

    def _grouped(self, x):
        shape = len(x), self.channels(x), x.shape[1] // self.channels(x)
        return x.contiguous().view(shape), (*shape, 1)

    def forward(self, x, weight=None, bias=None, eps=1e-5):
        if self.kind == "layer":
            return aten.native_layer_norm(x, x.shape[1:], weight, bias, eps)
        if self.kind == "rms":
            return aten._fused_rms_norm(x, x.shape[1:], weight, eps)
        grouped, sizes = self._grouped(x)
        y, *saved = aten.native_group_norm(grouped, weight, bias, *sizes, eps)
        return y.view(x.shape), *saved

    def backward(self, grad, x, saved, weight, bias, mask=(True,) * 3):
        if self.kind == "layer":
            return aten.native_layer_norm_backward(grad, x, x.shape[1:], *saved, weight, bias, mask)
        if self.kind == "rms":
            return aten._fused_rms_norm_backward(grad, x, x.shape[1:], *saved, weight, mask[:2])
        x, sizes = self._grouped(x)
        return aten.native_group_norm_backward(grad.view(x.shape), x, *saved, weight, *sizes, mask)

    def saved_by_aten(self, x):
        with native_core.disabled():
            return self.forward(x)[1:]


@pytest.fixture(params=["layer", "rms", "group"])
def norm(request):
    return Norm(request.param)
