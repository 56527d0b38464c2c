"""The conformance suite, on each kernel and each op, and gradients through PyTorch's samples."""

from functools import partial

import pytest
import torch

import native_core
from native_core.kit.conformance import Conformance
from native_core.plugin import Workload
from native_core.runtime import compiling
from native_core.torch_private.testing import opinfos
from native_ops_index.ops import OPS

pytestmark = pytest.mark.gpu

# Sums of whole numbers without -0, so that aten too has one result when a call is left to it.
ROWS = "x = x.round() + 0; i = ids(len(x), 700); v = like(700, *x.shape[1:]).round() + 0"
EACH = "x = x.round() + 0; i = ids(x.shape[1], len(x), 400); v = like(len(x), 400).round() + 0"
EXPANDED = ROWS + "; i = i[:, None].expand_as(v)"
# No two writes meet, so that every run has the same result.
UNIQUE = "i = like(len(x)).argsort()[:50]; v = like(50, *x.shape[1:])"
UNIQUE_EACH = "i = like(*x.shape).float().argsort(1)[:, :200]; v = like(*i.shape)"
BAGS = "i = ids(len(x), 900); o = torch.arange(0, 900, 7, device=x.device)"


def sample(name, shape, dtype, setup, call):
    return Workload(name, shape, dtype, call, setup=setup)


class TestIndexing(Conformance):
    ops = OPS
    samples = [
        sample("rows", (90, 48), "float32", ROWS, "x.index_select(0, i)"),
        sample("long odd rows", (90, 301), "float16", ROWS, "x.index_select(0, i)"),
        sample("odd rows", (90, 7), "bfloat16", ROWS, "x[i]"),
        sample(
            "two indices", (20, 30, 8), "int64", "i = ids(20, 40, 1); j = ids(30, 9)", "x[i, j]"
        ),
        sample("staged", (300, 512), "float32", EACH, "x.gather(1, i)"),
        sample("columns", (2000, 512), "float16", "i = ids(512, 400)", "x.index_select(1, i)"),
        sample("bags", (90, 48), "float32", BAGS, "aten._embedding_bag(x, i, o)"),
        sample("roll", (9, 16, 24), "float32", "", "x.roll((3, -5), (0, 1))"),
        sample("flip", (9, 16, 32), "uint8", "", "x.flip(0, 2)"),
        sample("sum of rows", (90, 48), "float32", ROWS, "x.index_add(0, i, v, alpha=0.5)"),
        sample("sum of odd rows", (90, 47), "float16", ROWS, "x.index_add(0, i, v)"),
        sample("sum of elements", (70, 33), "bfloat16", EACH, "x.scatter_add(1, i, v)"),
        sample("counts", (9, 33), "int64", EACH, "x.scatter_add(1, i, v)"),
        sample("mean", (90, 48), "float16", EXPANDED, "x.scatter_reduce(0, i, v, 'mean')"),
        sample("maximum", (90, 5), "float64", EXPANDED, "x.scatter_reduce(0, i, v, 'amax')"),
        sample("copy", (90, 48), "float32", UNIQUE, "x.index_copy(0, i, v)"),
        sample("staged write", (300, 512), "float32", UNIQUE_EACH, "x.scatter(1, i, v)"),
        sample(
            "embedding",
            (3000, 40),
            "float32",
            "i = skewed(500, len(x))",
            "aten.embedding_dense_backward(x, i, 500, 3, False)",
        ),
    ]
    errors = [
        sample("", (4, 6), "float32", "i = ids(4, 4).sort().values", call)
        for call in (
            "x.index_select(2, i)",
            "x.index_select(0, i.float())",
            "x.index_select(0, i.view(2, 2))",
            "x.index_select(0, i[:0])",
            "x.index_select(0, i.cpu())",
            "x.gather(0, i)",
            "x.gather(1, i.expand(5, 4))",
            "x[i, i, i]",
            "x[i, i[:3]]",
            "x[i > 1]",
            "x[i.short()]",
            "x[:0][i]",
            "x.index_add(0, i, x[:3])",
            "x.index_add(0, i, x.double())",
            "x.half().index_add(0, i, x.half(), alpha=1e6)",
            "x.index_add(0, i, x, alpha=1j)",
            "x.index_add_(0, i, x)",
            "x[:1].expand(4, 6).index_add_(0, i, x.clone())",
            "x.index_copy(0, i.int(), x)",
            "x.scatter_add(0, i.expand(4, 4), x[:, :3])",
            "x.scatter_reduce(0, i[None], x, 'median')",
            "x.char().scatter(0, i[None], 300)",
            "x.index_put((i,), x[:, :5], accumulate=True)",
            "x.index_put((i,), x.double(), accumulate=True)",
            "x.index_put_((i,), x, accumulate=True)",
            "x.roll((1, 2), 0)",
            "x.roll(1, 2)",
            "x.flip(0, -2)",
            "x.flip(2)",
            "x.bincount()",
            "i.view(2, 2).bincount()",
            "i.bincount(minlength=-1)",
            "i.bincount(x[0])",
            "(i - 9).bincount()",
            "aten._embedding_bag(x[0], i, i[:1])",
            "aten._embedding_bag(x, i.float(), i[:1])",
        )
    ]
    opinfo = ["index_select", "gather", "roll", "flip"]


DIFFERENTIABLE = [
    *("index_select", "gather", "__getitem__", "take_along_dim", "roll", "flip"),
    *("index_add", "scatter_add", "scatter_reduce", "scatter", "index_copy", "index_put"),
    *("nn.functional.embedding", "nn.functional.embedding_bag"),
]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_results_and_gradients_of_pytorchs_samples(force, name):
    """The reference is the CPU, in which the last of several writes wins."""

    def outcome(info, sample, device):
        def moved(value):
            if not torch.is_tensor(value):
                return value
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)

        x, args, kwargs = torch.utils._pytree.tree_map(
            moved, (sample.input, sample.args, sample.kwargs)
        )
        result = info.op(x, *args, **kwargs)
        leaves = torch.utils._pytree.tree_leaves((x, args, kwargs))
        inputs = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
        weights = torch.arange(result.numel()).cos().view(result.shape).to(result)
        gradients = torch.autograd.grad(result, inputs, weights, allow_unused=True)
        return [t if t is None else t.detach().to_dense().cpu() for t in (result, *gradients)]

    cases = [
        (info, sample)
        for info in opinfos()
        if info.name == name and info.variant_test_name != "prod"
        for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True)
        if "reduce" not in sample.kwargs and not sample.kwargs.get("scale_grad_by_freq")
        if sample.input.dim() > 0  # in deterministic mode, aten cannot scatter into a scalar
    ]
    expected = [outcome(*case, "cpu") for case in cases]
    calls = [partial(outcome, *case, "cuda") for case in cases]
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with compiling.wait_for_optional():
            assert any(record.kernel for call in calls for record in native_core.explain(call))
            for _ in range(2):  # the gate replays the second
                torch.testing.assert_close(
                    [call() for call in calls], expected, atol=1e-4, rtol=1e-5
                )
    finally:
        torch.use_deterministic_algorithms(False)


def test_double_backward(force):
    x = torch.randn(9, 4, dtype=torch.float64, device="cuda", requires_grad=True)
    i = torch.randint(9, (30,), device="cuda")

    def messages(x):
        return x.new_zeros(9, 4).index_add(0, i.flip(0), x[i].sin()).roll(1, 0)

    with compiling.wait_for_optional():
        assert all(record.kernel for record in native_core.explain(messages, x))
        assert torch.autograd.gradgradcheck(messages, x)
