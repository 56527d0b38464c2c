"""Inputs that have broken other libraries, and those that meet the ends of our chunks."""

import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import native_core
from native_core.kit.accuracy import ulp
from native_core.kit.replaying import assert_same_bits, in_both, in_python
from native_core.runtime import compiling

pytestmark = pytest.mark.gpu

aten = torch.ops.aten
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def ids(high, *shape):
    return torch.randint(high, shape, device="cuda")


def indices(kind, rows, count):
    if kind == "equal":
        return torch.full([count], rows - 1, device="cuda")
    if kind == "skewed":
        return (rows ** torch.rand(count, device="cuda")).long() - 1
    if kind == "runs of 8":  # so that runs end where chunks do
        return torch.arange(count, device="cuda") // 8 % rows
    return ids(rows, count)


@pytest.mark.parametrize("kind", ["uniform", "equal", "skewed", "runs of 8"])
@pytest.mark.parametrize("width", [1, 3, 8, 47, 50, 256, 1040])
@pytest.mark.parametrize("count", [1, 7, 8, 2047, 2048, 70_001])
def test_each_way_to_combine_whatever_the_runs(ours, deterministic, kind, width, count):
    count = min(count, 5_000_000 // width)
    x, values, i = randn(1000, width), randn(count, width), indices(kind, 1000, count)
    expanded = i[:, None].expand_as(values)
    ours(x.index_add, 0, i, values)
    ours(x.index_copy, 0, i, values)
    ours(x.bfloat16().scatter_reduce, 0, expanded, values.bfloat16(), "mean", include_self=False)
    ours(x.half().scatter_reduce, 0, expanded, values.half(), "amin")


@pytest.mark.parametrize("width", [1, 64])
def test_a_long_float32_sum_is_within_an_ulp_even_where_it_cancels(ours, width):
    values, i = randn(200_000, width) * 1000, indices("skewed", 50, 200_000)
    values, i = (
        torch.cat([values, randn(50, width), -values]),
        torch.cat([i, torch.arange(50).cuda(), i]),
    )
    result = ours(values.new_zeros(50, width).index_add, 0, i, values)
    truth = values[200_000:200_050].double()
    assert ((result - truth).abs() <= 1e-4 + ulp(truth.abs(), torch.float32)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_thousands_of_half_rows_into_one_do_not_saturate(ours, dtype):
    ones, i = torch.ones(8192, 64, dtype=dtype, device="cuda"), indices("equal", 2, 8192)
    assert ours(ones.new_zeros(2, 64).index_add, 0, i, ones)[1].unique().tolist() == [8192]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [31, 33, 63, 65, 127, 129, 131, 1001])
def test_rows_that_are_no_whole_vectors(ours, dtype, width):
    x, i = ids(200, 3, 40, width).to(dtype), torch.randperm(40, device="cuda")[:30]
    rows = ours(x.index_select, 1, i)
    ours(torch.zeros_like(x).index_copy, 1, i, rows), ours(x[0].index_select, 0, i.int())


def test_a_large_table_is_read_in_strips(ours):
    ours(randn(5000, 1024).index_select, 0, ids(5000, 10_001))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("pattern", ["uniform", "sorted", "the last row"])
def test_a_long_table_is_read_in_bands(force, pattern, dtype):
    """Three bands, of which the last is short, and a last block with a few indices."""
    x, i = randn(40_001, 168)[:, 4:-4], ids(40_001, 100_003)
    i = {"uniform": i, "sorted": i.sort().values, "the last row": i * 0 + 40_000}[pattern].to(dtype)
    with native_core.disabled():
        expected, negative, spaced = x[i], i - len(x), torch.stack([i, i * 0], 1)[:, 0]
    for call in (
        partial(x.index_select, 0, spaced),
        partial(x.gather, 0, i[:, None].expand_as(expected)),
        partial(x.__getitem__, negative.long()),
    ):
        with compiling.wait_for_optional():
            assert torch.equal(in_both(call, kernel="bands"), expected)


def test_minus_one_and_the_last_index_are_one_row(ours):
    x, i = randn(9, 16), torch.tensor([-1, 8, -9, 0, 8], device="cuda")
    assert torch.equal(ours(lambda: x[i]), torch.stack([x[8], x[8], x[0], x[0], x[8]]))
    total = ours(x.new_zeros(9, 16).index_put, (i,), x.new_ones(()), accumulate=True)
    assert total[:, 0].tolist() == [2, 0, 0, 0, 0, 0, 0, 0, 3]


def test_negative_indices_that_deterministic_aten_accepts_still_work(ours, deterministic):
    x, values, i = randn(9, 4), randn(3, 4), torch.tensor([-1, 2, -9], device="cuda")
    for op in x.index_add, x.index_copy:
        with native_core.disabled():
            expected = op(0, i, values)
        assert torch.equal(in_both(lambda op=op: op(0, i, values)), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_offsets_past_32_bits(force, dtype):
    rows, width = 70_000, 1 << 15  # over 2**31 elements, and 2**32 bytes
    x = torch.zeros(rows, width, dtype=torch.bfloat16, device="cuda")
    i, values = (
        torch.tensor([rows - 1, 5, rows - 1], dtype=dtype, device="cuda"),
        randn(3, width).round().to(x.dtype),
    )
    with compiling.wait_for_optional():
        in_python(lambda: x.index_add_(0, i, values))
        assert torch.equal(x[-1], values[0] + values[2]) and torch.equal(x[5], values[1])
        assert torch.equal(in_both(lambda: x.index_select(0, i))[2], x[-1])
        in_both(lambda: x.index_put_((i[:1],), values[1:2])[-1])
        assert torch.equal(x[-1], values[1])
        assert torch.equal(in_python(lambda: x.flip(0))[0], values[1])
        assert torch.equal(
            in_python(lambda: x.index_select(1, i[1:2].expand(2048)))[-1, -1], values[1, 5]
        )
        bag = in_python(lambda: F.embedding_bag(i, x, i.new_zeros(1), mode="sum"))
        assert torch.equal(bag[0], 3 * values[1])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_strides_of_indices_and_values_are_honoured(ours, deterministic, dtype):
    x, source = randn(40, 24, dtype=dtype), randn(90, 30, dtype=dtype)
    for i in ids(40, 1, 24).expand(70, 24), ids(40, 20, 60).t(), ids(40, 140, 1)[::2].expand(70, 9):
        ours(x.scatter_add, 0, i, source), ours(x.scatter, 0, i, source), ours(x.gather, 0, i)
        ours(x.scatter_add, 0, i.int(), source[:1, :1].expand(90, 30))
    i = ids(24, 70)
    for values in source[:40, :1], source[0, :1], source[0, 0], source[:70, 0]:
        for accumulate in False, True:
            ours(aten.index_put, x, [None, i], values, accumulate)
            ours(aten.index_put, x.t(), [i[:, None], ids(40, 1)], source[:70, :1], accumulate)


def test_indices_with_a_slice_between_them(ours, deterministic):
    x, i, j = randn(6, 7, 8, 16), ids(6, 30), ids(8, 5, 1)
    assert ours(lambda: x[i, :, j]).shape == (5, 30, 7, 16)
    ours(aten.index_put, x, [i, None, j], randn(5, 30, 7, 16), True)
    ours(lambda: x[i, i % 7, i % 8, i])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_nans_and_infinities(ours, dtype, reduce, include_self):
    x, values, i = randn(300, 8, dtype=dtype), randn(5000, 8, dtype=dtype), ids(290, 5000, 1)
    for tensor in x, values:
        for special in math.nan, math.inf, -math.inf:
            tensor[torch.rand_like(tensor) < 0.02] = special
    result = ours(
        x.scatter_reduce, 0, i.expand_as(values), values, reduce, include_self=include_self
    )
    assert result.isnan().any() and result.isinf().any() and result.isfinite().any()
    assert_same_bits(result[290:], x[290:])  # which no index names


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("by_frequency", [False, True])
def test_the_padding_row_of_an_embedding_gets_no_gradient(ours, dtype, by_frequency):
    i, grad = indices("skewed", 300, 40_000).view(200, 200), randn(200, 200, 24, dtype=dtype)
    grad[i == 0] = math.nan
    result = ours(aten.embedding_dense_backward, grad, i, 300, 0, by_frequency)
    assert not result[0].any() and result.isfinite().all() and result[1].any()


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("mode, is_weighted", [(0, False), (0, True), (1, False)])
@pytest.mark.parametrize("width, has_last_offset", [(64, False), (5, True)])
def test_bags_that_are_empty_long_or_padded(
    ours, dtype, index_dtype, mode, is_weighted, width, has_last_offset
):
    x, i = randn(50, width, dtype=dtype), indices("skewed", 50, 3000).to(index_dtype)
    offsets = i.new_tensor([0, 0, 1, 4, 4, 2990, *[3000] * (1 + has_last_offset)])
    weights = randn(3000, 2, dtype=dtype)[:, 0] if is_weighted else None
    arguments = x, i, offsets, False, mode, False, weights, has_last_offset, 1
    result, *saved = ours(aten._embedding_bag, *arguments)
    assert_same_bits(ours(aten._embedding_bag_forward_only, *arguments)[0], result)
    gradient = ours(
        aten._embedding_bag_dense_backward, result, i, *saved, 50, False, mode, weights, 1
    )
    assert not gradient[1].any() and gradient[0].any()


@pytest.mark.parametrize("count", [1, 2])
def test_the_only_indices_may_be_in_a_later_bag(force, count):
    x, i = randn(9, 8).requires_grad_(), torch.full([count], 4, device="cuda")
    grad = randn(3, 8)
    F.embedding_bag(i, x, i.new_zeros(3), mode="sum").backward(grad)
    assert torch.equal(x.grad[4], count * grad[2])


def test_the_gradient_of_maxima_of_bags_no_longer_raises_in_deterministic_mode(ours, deterministic):
    x, i, offsets = randn(50, 24), ids(50, 3000), torch.tensor([0, 0, 1, 9, 900], device="cuda")
    result, *saved = aten._embedding_bag(x, i, offsets, False, 2)
    gradient = ours(aten._embedding_bag_dense_backward, result + 1, i, *saved, 50, False, 2, None)
    torch.testing.assert_close(gradient.sum(0), (result[1:] + 1).sum(0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, *FLOATS], ids=str)
@pytest.mark.parametrize("length", [1024, 1028])
def test_masks_are_made_in_shared_memory(ours, dtype, length):
    x, i = (randn(200, length) * 9).to(dtype), ids(length, 200, 600)
    for value in 0, 1, True, *[-0.0, math.inf, -math.inf] * dtype.is_floating_point:
        with native_core.disabled():
            expected = x.scatter(1, i, value)
        assert_same_bits(in_both(lambda v=value: x.scatter(1, i, v), kernel="staged"), expected)
        assert_same_bits(in_both(lambda v=value: x.clone().scatter_(1, i, v)), expected)
    ours(x.scatter, 1, i[:150], 1)  # which leaves rows to be copied alone


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("length", [64, 68, 66, 67])
def test_flips_and_rolls_of_any_alignment(ours, dtype, length):
    whole = ids(200, 5, 6, 7, length).to(dtype)
    for x in whole, whole[..., 2:], whole.permute(0, 3, 1, 2), whole[:, :1].expand_as(whole):
        for dims in [3], [1], [0, 2], [2, 3], [0, 1, 2, 3]:
            ours(x.flip, dims), ours(x.roll, [16, -3, 1000, 0][: len(dims)], dims)
        ours(x.roll, [1, 2], [3, -1])
    ours(whole.roll, -32)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("high, least_length", [(1, 0), (200, 361), (200, 50_000)])
def test_bincount(force, dtype, high, least_length):
    x = ids(high, 600_002).to(dtype)[::2]
    with compiling.wait_for_optional():
        result = in_python(lambda: x.bincount(minlength=least_length), "bincount")
        assert "tally" in [record.kernel for record in native_core.explain(x.bincount)]
    assert_same_bits(result.cpu(), x.cpu().bincount(minlength=least_length))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_a_weighted_bincount_no_longer_raises_in_deterministic_mode(deterministic, dtype):
    x, weights = ids(30, 5000), (randn(5000) * 9).round().to(dtype)
    assert_same_bits(
        in_python(lambda: x.bincount(weights), "bincount").cpu(), x.cpu().bincount(weights.cpu())
    )


def test_integer_sums_wrap_as_atens_do(ours):
    values = ids(2**31 - 1, 100_000, 3).int().where(ids(2, 100_000, 1) == 0, 1)
    ours(values.new_ones(7, 3).index_add, 0, ids(7, 100_000), values)


def test_a_copy_on_write_sibling_of_the_target_is_left_alone(force):
    x, i, values = randn(90, 8), ids(90, 500), randn(500, 8)
    original, expected = x.clone(), x.index_add(0, i, values)
    assert_same_bits(in_both(lambda: x._lazy_clone().index_put_((i,), values, True)), expected)
    assert_same_bits(x, original)


BAD_INDEX = """
    import sys, torch, native_core
    from native_core.runtime import compiling
    x, v = torch.zeros(200, 256, device="cuda"), torch.ones(200, 256, device="cuda")
    i, o = torch.arange(200, device="cuda"), torch.tensor([0, 9], device="cuda")
    call = eval("lambda: " + sys.argv[1])
    with compiling.wait_for_optional():
        print(native_core.explain(call)[-1].kernel, flush=True)
    exec(sys.argv[2])
    call()
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    "kernel, call, spoil",
    [
        ("pieces", "x[i]", "i[7] = -201"),
        ("pieces", "x.index_copy_(0, i, v)", "i[7] = 2**32"),
        ("bands", "x.repeat(150, 1).index_select(0, i.repeat(300))", "i[7] = 30_000"),
        ("staged", "x.index_select(1, i)", "i[7] = -1"),
        ("held runs", "x.index_add_(0, i, v)", "i[7] = 200"),
        ("held runs", "x.index_put_((i,), v, True)", "i[7] = -2**63"),  # a NaN cast to int64
        ("tally", "i.clone().index_add_(0, i, i)", "i[7] = 200"),
        ("bags", "torch.embedding_bag(x, i, o)", "o[1] = 201"),
    ],
)
def test_an_index_out_of_range_gives_a_device_assert(python, kernel, call, spoil):
    done = python.code(BAD_INDEX, call, spoil, returncode=1, NATIVE_OPS_FORCE="1")
    assert done.stdout.split("\n")[0] == kernel
    assert "device-side assert triggered" in done.stderr and "native-ops" in done.stderr


def test_a_report_on_a_program_that_indexes_leaves_the_gpu_usable(python, tmp_path):
    source = """
        import torch
        x, i = torch.randn(999, 64, device="cuda"), torch.randint(999, (9999,), device="cuda")
        x.index_put_((i,), x[i], accumulate=True).sort()
    """
    done = python.code(source, NATIVE_OPS_REPORT=".", NATIVE_OPS_FORCE="1")
    calls = json.loads(next(tmp_path.glob("*.json")).read_text())["calls"]
    assert {call["op"].split(".")[0] for call in calls if call["saved_ms"] is not None} == {"sort"}
    assert "Assertion" not in done.stderr
