"""With default settings, a row gives the same bits in any batch, as it does on stock PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import native_core
from native_core.kit.replaying import assert_same_bits, in_gate, in_python

pytestmark = pytest.mark.gpu

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
LENGTHS = 2, 6, 16, 49, 96, 197, 1000, 1536, 4096, 4616, 20_000, 50_257, 151_936, 600_000
MOST = 4_000_000  # elements of a batch, unless it has only a few rows


def group_norm(x, weight):
    channels = next(count for count in (8, 7, 3, 1) if x.shape[1] % count == 0)
    return F.group_norm(x.unflatten(1, (channels, -1)), 1, weight[:channels]).flatten(1)


OPS = {
    "softmax": lambda x, weight: x.softmax(1),
    "log_softmax": lambda x, weight: x.log_softmax(1),
    "layer_norm": lambda x, weight: F.layer_norm(x, x.shape[1:], weight, weight),
    "rms_norm": lambda x, weight: F.rms_norm(x, x.shape[1:], weight),
    "group_norm": group_norm,
}


def with_gaps(x):
    return x.new_empty(len(x), x.shape[1] + 3)[:, 1:-2].copy_(x)


def with_gradient(op, x, grad):
    x = x.detach().requires_grad_()
    y = op(x)
    return y.detach(), *torch.autograd.grad(y, x, grad)


def kernels_of(call):
    return [record.kernel for record in native_core.explain(call)]


@DTYPES
@pytest.mark.parametrize("name", OPS)
def test_rows(name, dtype):
    taken = 0
    for length in LENGTHS:
        rows = max(min(MOST // length, 70_000), 12)
        x, grad = torch.randn(2, rows, length, device="cuda").to(dtype)
        trained = torch.randn(length, device="cuda").to(dtype).requires_grad_()

        def call(part=slice(None), arrange=lambda x: x, weight=trained, x=x, grad=grad):
            return with_gradient(lambda x: OPS[name](x, weight), arrange(x[part]), grad[part])

        whole, kernels = call(), kernels_of(call)
        taken += all(kernels)
        parts = slice(0, 1), slice(3, 10), slice(1, rows // 2)
        for part, arrange in zip(parts * 2, [lambda x: x] * 3 + [with_gaps] * 3, strict=True):

            def frozen(part=part, arrange=arrange, call=call, weight=trained.detach()):  # noqa: B008
                return call(part, arrange, weight)

            assert kernels_of(frozen) == kernels or not any(kernels), (length, part)
            if any(kernels):
                for results in frozen(), in_gate(frozen):
                    assert_same_bits(results, [tensor[part] for tensor in whole], strides=False)
    assert taken >= (5 if "softmax" in name else len(LENGTHS))


@DTYPES
@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("length", [3, 21, 63, 200, 1000, 9000])
def test_columns(op, dtype, length):
    """The batch may come before the dim or after it. aten's own bits change with fewer than 65
    columns of 64 or more elements."""
    x, grad = torch.randn(2, 5000 // length + 2, length, 260, device="cuda").to(dtype)
    whole = in_python(lambda: with_gradient(lambda x: op(x, 1), x, grad))
    for columns in slice(None), slice(1, 66), slice(4, 72), slice(0, 2 if length < 64 else 129):
        for arrange in torch.Tensor.contiguous, lambda x: x:
            part, part_grad = (arrange(tensor[1:2, :, columns]) for tensor in (x, grad))

            def call(part=part, part_grad=part_grad):
                return with_gradient(lambda x: op(x, 1), part, part_grad)

            for results in in_python(call), in_gate(call):
                assert_same_bits(results, [t[1:2, :, columns] for t in whole], strides=False)


def test_chunks_of_an_out_tensor():
    x = torch.randn(9, 3001, device="cuda")
    whole, out = in_python(lambda: x.softmax(1)), torch.empty_like(x)
    for run in in_python, in_gate:
        out.zero_()
        for chunk, target in zip(x.split(2), out.split(2), strict=True):
            run(lambda chunk=chunk, target=target: torch.softmax(chunk, 1, out=target))
        assert_same_bits(out, whole)
