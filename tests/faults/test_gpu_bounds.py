"""Every kernel family on inputs with ragged ends, in allocations that end where they do.

`benchmarks/sanitize.sh` runs this under compute-sanitizer.
"""

import pytest
import torch

from native_core import batch_invariant, enable_operations
from native_core.runtime import compiling

pytestmark = pytest.mark.gpu


def on_gpu(layout, rows, n, dtype, data):
    """A view to reduce, and the dim of its rows."""
    values = {
        "normal": lambda: 20 * torch.randn(rows, n),
        "ascending": lambda: torch.linspace(-100, 100, n).repeat(rows, 1),
        "masked": lambda: torch.where(torch.rand(rows, n) < 0.99, -128.0, torch.randn(rows, n)),
    }[data]().to(dtype)
    if layout == "columns":
        return values.t().contiguous().cuda(), 0
    if layout == "unaligned":
        return torch.cat([values[0, :1], values.view(-1)]).cuda()[1:].view(rows, n), 1
    if layout == "every other":
        return values.repeat_interleave(2, 1)[:, :-1].contiguous().cuda()[:, ::2], 1
    return values.cuda(), 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(
    "layout, rows, n, k, sorted",
    [
        ("rows", 37, 256, 8, True),
        ("unaligned", 9, 1021, 50, True),
        ("unaligned", 2, 12289, 100, True),
        ("unaligned", 2, 300001, 50, True),
        ("unaligned", 1100, 1031, 9, True),
        ("columns", 3, 9001, 20, True),
        ("unaligned", 2, 3001, 1500, True),
        ("unaligned", 2, 3001, 1500, False),
        ("unaligned", 1, 70001, 11000, True),
        ("rows", 1, 70001, 11000, False),
        ("unaligned", 1, 320001, 11000, True),
    ],
)
def test_topk(ours, dtype, layout, rows, n, k, sorted):
    for data in ("normal", "ascending", "masked"):
        x, dim = on_gpu(layout, rows, n, dtype, data)
        ours(torch.topk, x, k, dim, sorted=sorted)


@pytest.mark.parametrize(
    "op, dtype",
    [(torch.var_mean, torch.float32), (torch.max, torch.bfloat16), (torch.sum, torch.bool)],
)
@pytest.mark.parametrize(
    "layout, rows, n",
    [
        ("rows", 301, 24),
        ("rows", 1501, 3),
        ("rows", 140, 9001),
        ("unaligned", 301, 49),
        ("unaligned", 70, 1027),
        ("unaligned", 3, 150001),
        ("unaligned", 1, 3000001),
        ("every other", 70, 333),
        ("columns", 1024, 21),
        ("columns", 77, 203),
        ("columns", 24, 40003),
    ],
)
def test_reductions(ours, op, dtype, layout, rows, n):
    x, dim = on_gpu(layout, rows, n, dtype, "normal")
    ours(op, x, dim)
    if dtype.is_floating_point:
        with batch_invariant():
            ours(torch.var_mean, x, dim)


ROWS = [
    ("rows", 301, 24),
    ("rows", 301, 84),
    ("rows", 140, 4104),
    ("unaligned", 301, 49),
    ("unaligned", 70, 1029),
    ("rows", 5, 20_016),
    ("unaligned", 5, 20_001),
    ("unaligned", 301, 24),
    ("unaligned", 301, 84),
    ("unaligned", 1, 1_000_005),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "layout, rows, n", [*ROWS, ("columns", 50_004, 21), ("columns", 77, 203), ("columns", 6, 9003)]
)
def test_softmax(ours, dtype, layout, rows, n):
    x, dim = on_gpu(layout, rows, n, dtype, "normal")
    ours(torch.log_softmax, x, dim)
    ours(torch.ops.aten._softmax_backward_data, x, x.softmax(dim), dim, dtype)


@pytest.mark.parametrize("dtype, n", [(torch.float32, 260_004), (torch.bfloat16, 520_008)], ids=str)
def test_a_log_softmax_gradient_that_streams_its_saved_result(ours, dtype, n):
    grad, _ = on_gpu("rows", 5, n, dtype, "normal")
    y, op = on_gpu("rows", 5, n, dtype, "normal")[0].log_softmax(1), torch.ops.aten
    expected = ours(op._log_softmax_backward_data, grad, y, 1, dtype)
    assert torch.equal(op._log_softmax_backward_data.out(grad, y, 1, dtype, out=y), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout, rows, n", ROWS)
def test_norms(ours, dtype, layout, rows, n):
    (x, _), aten, mask = on_gpu(layout, rows, n, dtype, "normal"), torch.ops.aten, [True] * 3
    weight = x[0].clone()
    arguments = x, [n], weight, weight, 1e-5
    ours(aten.native_layer_norm, *arguments)
    saved = aten.native_layer_norm(*arguments)[1:]
    ours(aten.native_layer_norm_backward, x, x, [n], *saved, weight, weight, mask)

    channels = 7 if n % 7 == 0 else 3
    x, weight, sizes = (
        x.view(rows, channels, -1),
        weight[:channels].clone(),
        (rows, channels, n // channels, 1),
    )
    arguments = x, weight, weight, *sizes, 1e-5
    ours(aten.native_group_norm, *arguments)
    saved = aten.native_group_norm(*arguments)[1:]
    ours(aten.native_group_norm_backward, x, x, *saved, weight, *sizes, mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows, n", [(301, 88), (77, 776)])
def test_transposed_norms(ours, dtype, rows, n):
    x, aten = on_gpu("columns", rows, n, dtype, "normal")[0].t(), torch.ops.aten
    weight, grad = x[0].contiguous(), x.contiguous()
    _, *saved = ours(aten.native_layer_norm, x, [n], weight, weight, 1e-5)
    ours(aten.native_layer_norm_backward, grad, x, [n], *saved, weight, weight, [True] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize(
    "layout, rows, n",
    [
        ("unaligned", 301, 13),
        ("columns", 77, 31),
        ("unaligned", 141, 197),
        ("columns", 141, 1001),
        ("unaligned", 2, 60_001),
    ],
)
def test_sorting_and_selection(ours, dtype, layout, rows, n):
    x, dim = on_gpu(layout, rows, n, dtype, "masked")
    ours(torch.sort, x, dim), ours(torch.nanmedian, x, dim)
    if dtype == torch.float32:
        ours(torch.quantile, x, torch.tensor([0, 1, 2, torch.nan], device="cuda"), dim)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(
    "layout, rows, n",
    [
        ("unaligned", 301, 5),
        ("rows", 141, 208),
        ("rows", 3, 40_016),
        ("rows", 1, 40_015),
        ("unaligned", 2, 40_001),
        ("columns", 48, 3001),
        ("columns", 5, 9001),
    ],
)
def test_scans(ours, dtype, layout, rows, n):
    x, dim = on_gpu(layout, rows, n, dtype, "normal")
    ours(torch.cumsum, x, dim), ours(torch.cummax, x, dim)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout, rows, n", [("rows", 136, 200), ("unaligned", 131, 77)])
def test_pointwise(ours, dtype, layout, rows, n):
    x, _ = on_gpu(layout, rows, n, dtype, "normal")
    beside = torch.float16 if dtype == torch.float32 else torch.float32
    other, row = on_gpu("columns", rows, n, beside, "normal")[0].t(), x[0].clone()
    enable_operations("copy_", "cat", "mul", "add")
    with compiling.wait_for_optional():
        ours(x.mul, row), ours(x.add, other), ours(other.contiguous)
        ours(torch.cat, [x[:, 8:], x[:, :8]], 1), ours(torch.cat, [other, x], 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "layout, rows, n",
    [("rows", 141, 264), ("unaligned", 133, 258), ("rows", 3001, 1), ("columns", 9, 47)],
)
def test_indexing(ours, dtype, layout, rows, n):
    x, dim = on_gpu(layout, rows, n, dtype, "normal")
    x, aten = x.movedim(dim, 1), torch.ops.aten
    i = (rows ** torch.rand(4099)).long().sub(1).flip(0).cuda()
    i[-1], each, offsets = (
        rows - 1,
        torch.randint(n, (rows, n), device="cuda"),
        i.new_tensor([0, 9]),
    )
    with compiling.wait_for_optional():
        values = ours(x.index_select, 0, i)
        ours(x.gather, 1, each), ours(x.flip, 0, 1), ours(x.roll, (1, 8), (0, 1))
        ours(x.scatter, 1, each.argsort(1), x), ours(x.scatter_add, 1, each, x)
        ours(x.index_add, 0, i, values), ours(i.new_zeros(rows).index_add, 0, i, i % 3)
        ours(x.scatter_reduce, 0, i[:, None].expand_as(values), values, "mean")
        bags, *saved = ours(aten._embedding_bag, x.contiguous(), i, offsets, False, 1)
        ours(aten._embedding_bag_dense_backward, bags, i, *saved, rows, False, 1, None)


def test_a_gather_in_bands(ours):
    x, i = torch.randn(50_001, 68).cuda(), torch.arange(100_003).flip(0).remainder(50_001).cuda()
    with compiling.wait_for_optional():
        ours(x.index_select, 0, i)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7, 9), (1, 24, 3, 1204)])
def test_images(ours, dtype, layout, shape):
    x, aten = torch.randn(shape).to(dtype, memory_format=layout).cuda(), torch.ops.aten
    size, grid = (11, 2 * shape[3] + 1), torch.randn(len(x), 13, 77, 2).to(x)
    resized = ours(aten.upsample_bicubic2d, x, size, False)
    ours(aten.upsample_bilinear2d_backward, resized, size, shape, True)
    ours(aten.reflection_pad2d_backward, ours(aten.reflection_pad2d, x, [2] * 4), x, [2] * 4)
    ours(aten._adaptive_avg_pool3d, x, [2, 2, 5])
    ours(aten.adaptive_max_pool2d, x, [1, 1]), ours(aten._adaptive_avg_pool3d, x, [1, 1, 1])
    values, indices = ours(aten.max_pool2d_with_indices, x, 3, 2, 1, 1, True)
    ours(aten.max_pool2d_with_indices_backward, values, x, 3, 2, 1, 1, True, indices)
    sampled = ours(aten.grid_sampler_2d, x, grid, 0, 0, False)
    ours(aten.grid_sampler_2d_backward, sampled, x, grid, 0, 1, False, [True, True])


@pytest.mark.parametrize("shape", [(3, 3, 7, 9), (2, 4, 9, 16)], ids=str)
@pytest.mark.parametrize("length, stride, padding", [(3, 1, 1), (5, 2, 2), (7, 2, 0)])
def test_convolutions(ours, shape, length, stride, padding):
    x, aten, channels = torch.randn(shape).bfloat16().cuda(), torch.ops.aten, shape[1]
    weight, bias = torch.randn(channels, 1, length, length).to(x), torch.randn(channels).to(x)
    window = [stride] * 2, [padding] * 2, [1, 1]
    y = ours(aten._conv_depthwise2d, x, weight, [length] * 2, bias, *window)
    ours(aten.convolution_backward, y, x, weight, None, *window, False, [0], channels, [True] * 3)
    for count, layout in (8, torch.channels_last), (67, torch.contiguous_format):
        weight = torch.randn(count, channels, length + 1, length + 1).to(x, memory_format=layout)
        options = [padding + 1] * 2, [stride] * 2, [1, 1], 1, False, False, True
        y = ours(aten.cudnn_convolution, x, weight, *options)
        if count == 8:
            options = *options[1::-1], [1, 1], False, [0], 1, [False, True, True]
            ours(aten.convolution_backward, y, x, weight, [count], *options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 1029), (1100, 3), (3, 37, 45), (3, 64, 44)], ids=str)
def test_losses(ours, dtype, shape):
    ops, options = torch.ops.native_ops, (1, 2, 0.1)
    logits = torch.randn(shape).to(dtype).movedim(1, -1).contiguous().cuda().movedim(-1, 1)
    target = torch.randint(shape[1], (shape[0], *shape[2:])).cuda()
    log_p, weight = ours(logits.log_softmax, 1), torch.rand(shape[1]).to(logits)
    sums = (log_p * weight.view(-1, *[1] * len(shape[2:]))).sum(1, dtype=torch.float32)
    loss, total = ours(ops.class_losses, log_p, target, weight, sums, *options, dtype)
    ours(ops.logit_gradient, loss, log_p, target, weight, weight.float().sum(), total, *options)
    if len(shape) == 2:
        _, gradient, _ = ours(ops.loss_and_gradient, logits, target, 2, dtype)
        ours(lambda: ops.scale_counted_rows_(gradient.clone(), loss, target, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_masks(ours, dtype):
    x = torch.randn(37, 72).to(dtype).cuda()
    enable_operations("lt", "masked_fill", "where", "silu")
    with compiling.wait_for_optional():
        for view in x[:, 8:], x[:, 1:]:
            mask = ours(torch.lt, view, view[-1])
            ours(view.masked_fill, mask[:, -1:], 0), ours(torch.where, mask[-1], view, x[-1, -1])
        ours(torch.nn.functional.silu, x[:, 8:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_optimiser(ours, dtype):
    def tensors():
        return [torch.rand(n).to(dtype).cuda()[n % 2 :] for n in (2, 3, 8192, 8194, 20_481) * 9]

    ours(torch._foreach_norm, tensors())
    ours(torch._foreach_mul_, tensors(), torch.rand(()).to(dtype).cuda())
    lists = *(tensors() for _ in range(5)), [torch.ones(()).cuda() for _ in range(45)]
    numbers = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8}
    ours(torch._fused_adamw_, *lists, **numbers, amsgrad=True, maximize=False)
