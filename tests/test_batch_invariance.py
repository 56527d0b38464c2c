"""In the batch-invariant mode, a row gives the same bits in any batch, place and layout."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import native_core
from native_core.kit.replaying import assert_same_bits, in_gate
from native_core.plugin import NativeOpsWarning, settings

for package in "topk", "reductions", "norm", "sort", "scan":
    pytest.importorskip(f"native_ops_{package}")

pytestmark = pytest.mark.gpu

ROWS = 48  # that differ. Every batch is drawn from them.
BATCHES = 2, 7, 300, 70000
LENGTHS = 3, 21, 49, 128, 1000, 4096, 50257, 1 << 20
MOST = 72_000_000  # elements of a batch


def parameter(x, size, seed):
    """It is as far out of line as `x` is."""
    values = torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(x)
    return shifted(values, x.storage_offset()).requires_grad_(x.storage_offset() == 0)


def group_norm(x, dim):
    channels = next(c for c in (8, 7, 3, 1) if x.shape[1] % c == 0)
    weights = (parameter(x, channels, seed) for seed in (1, 2))
    return F.group_norm(x.unflatten(1, (channels, -1)), 1, *weights).flatten(1)


NORMS = {
    "layer_norm": lambda x, dim: F.layer_norm(
        x, x.shape[1:], parameter(x, x.shape[1], 1), parameter(x, x.shape[1], 2)
    ),
    "rms_norm": lambda x, dim: F.rms_norm(x, x.shape[1:], parameter(x, x.shape[1], 1)),
    "group_norm": group_norm,
}
ROUNDING = "sum nansum mean prod var std var_mean std_mean logsumexp".split()
ALONG = "softmax log_softmax cumsum cumprod logcumsumexp cummax cummin".split()
CHOOSING = "amax amin aminmax max min argmax argmin any all count_nonzero median".split()
OPS = {
    **{name: getattr(torch, name) for name in ROUNDING + ALONG + CHOOSING},
    "vector_norm": torch.linalg.vector_norm,
    "3-norm": partial(torch.linalg.vector_norm, ord=3),
    "topk": lambda x, dim: x.topk(3, dim, sorted=False),
    **NORMS,
}
NO_GRADIENT = "prod", "cumprod", "cummax", "cummin", "aminmax"
CASES = [
    *((name, "float32") for name in OPS),
    *((name, "bfloat16") for name in ("sum", "var_mean", "logsumexp", "softmax", "cumsum", *NORMS)),
    *((name, "float16") for name in ("mean", "vector_norm", "log_softmax", "logcumsumexp")),
    *((name, "float64") for name in ("vector_norm", "var", "logsumexp", "cumprod")),
]


def shifted(x, offset, padding=0):
    """A copy that starts so many elements out of line, with gaps after its rows."""
    shape = *x.shape[:-1], x.shape[-1] + padding
    return x.new_empty(offset + math.prod(shape))[offset:].view(shape)[..., : x.shape[-1]].copy_(x)


LAYOUTS = {
    "contiguous": (lambda x: shifted(x, 0), 1),
    "at an odd offset": (lambda x: shifted(x, 1), 1),
    "with odd gaps": (lambda x: shifted(x, 3, 5), 1),
    "as columns": (lambda x: shifted(x.t(), 0), 0),
    "as columns at an odd offset": (lambda x: shifted(x.t(), 1), 0),
}


def rows_for(name, dtype, length):
    """With the gradient that comes back to each."""
    generator = torch.Generator("cuda").manual_seed(length)
    x, grad = torch.randn(2, ROWS, length, device="cuda", dtype=torch.float64, generator=generator)
    if "prod" in name:
        x = 1 + x / length**0.5
    return x.to(getattr(torch, dtype)), grad.to(getattr(torch, dtype))


def results(name, x, grad, dim):
    """The op's, and its input gradient, each with the batch first."""
    x = x.detach().requires_grad_(name not in NO_GRADIENT)
    out = OPS[name](x, dim=dim)
    out = list(out) if isinstance(out, tuple) else [out]
    if out[0].requires_grad:
        part = grad.select(dim, 0) if out[0].dim() == 1 else grad.narrow(dim, 0, out[0].shape[dim])
        out[0].backward(part)
        out.append(x.grad)
    return [tensor.detach() if dim else tensor.detach().t() for tensor in out]


def from_python(call):
    given = []
    records = native_core.explain(lambda: given.extend(call()))
    assert any(record.kernel for record in records)
    assert not [record for record in records if "not batch-invariant" in (record.reason or "")]
    return given


def from_both(call):
    given = from_python(call)
    assert_same_bits(in_gate(call), given)
    return given


def differences(name, dtype, run, lengths=LENGTHS):
    """The calls in which some row is not what it is alone."""
    for length in lengths:
        x, grad = rows_for(name, dtype, length)
        alone = [run(partial(results, name, x[[r]], grad[[r]], 1)) for r in range(2)]
        alone += [results(name, x[[r]], grad[[r]], 1) for r in range(2, ROWS)]
        expected = [torch.cat(parts) for parts in zip(*alone, strict=True)]
        for batch, (layout, (arrange, dim)) in itertools.product((1, *BATCHES), LAYOUTS.items()):
            if batch * length > MOST or (dim == 0 and name in NORMS):
                continue
            drawn = torch.randint(ROWS, [batch], generator=torch.Generator().manual_seed(batch))
            given = run(partial(results, name, arrange(x[drawn]), arrange(grad[drawn]), dim))
            try:
                assert_same_bits(given, [tensor[drawn] for tensor in expected], strides=False)
            except AssertionError:
                yield f"{batch} x {length}, {layout}"


@pytest.fixture
def invariant():
    with native_core.batch_invariant():
        yield
    torch.cuda.empty_cache()  # gigabytes, which parallel workers may need


@pytest.mark.parametrize("name, dtype", CASES)
def test_a_row_is_the_same_in_every_batch(invariant, name, dtype):
    lengths = (49, 50257) if name in CHOOSING else LENGTHS  # which no order could change
    assert list(differences(name, dtype, from_both, lengths)) == []


@pytest.mark.parametrize("name", ["sum", "var", "cumsum"])
def test_without_the_mode_it_is_not(name):
    assert any(differences(name, "float32", lambda call: call()))


@pytest.mark.parametrize("name, dtype", [case for case in CASES if case[0] not in CHOOSING])
def test_results_keep_the_promise_of_accuracy(invariant, monkeypatch, name, dtype):
    monkeypatch.setattr(settings, "check", True)
    for length in LENGTHS:
        x = rows_for(name, dtype, length)[0][:8]
        if name not in NORMS:
            x[0, -1], x[1, 0], x[2], x[3, 1:] = math.nan, math.inf, -math.inf, -math.inf
        x[4] += 100 * ("prod" not in name)
        from_python(lambda x=x: [OPS[name](x, dim=1)])


@pytest.mark.parametrize("op", [torch.sum, torch.var])
@pytest.mark.parametrize("shape", [(6, 7, 7), (5, 16, 32), (64, 28, 28)])
def test_several_dims_in_any_order_in_memory(invariant, op, shape):
    torch.manual_seed(0)
    x = torch.randn(12, *shape, device="cuda").mul(3).exp()
    expected = torch.stack([op(sample) for sample in x])
    for order in random.Random(0).sample(list(itertools.permutations(range(4))), 8):
        view = x.permute(order).contiguous().permute([order.index(d) for d in range(4)])
        assert_same_bits(from_both(lambda view=view: [op(view, (1, 2, 3))]), [expected])


def test_a_row_of_many_millions(invariant):
    torch.manual_seed(0)
    x = torch.randn(9_000_001, 4, device="cuda")
    expected = torch.stack([column.sum() for column in x.t().contiguous()])
    assert_same_bits(from_both(lambda: [x.sum(0)]), [expected])
    torch.testing.assert_close(expected, x.cpu().double().sum(0).to(x), rtol=3e-7, atol=0)


def test_a_trait_of_the_users(invariant):
    from native_ops_reductions import reduce, traits

    torch.manual_seed(0)
    x = torch.randn(5000, 1000, device="cuda")
    expected = torch.stack([reduce(traits.SumOps(), row) for row in x[:20]])
    assert torch.equal(reduce(traits.SumOps(), x.t().contiguous(), 0)[:20], expected)
    assert torch.equal(reduce(traits.ArgMaxOps(), x, 1, dtype=torch.int64), x.argmax(1))


def test_an_unsorted_topk_comes_sorted(invariant):
    x = torch.randn(300, 5000, device="cuda")
    expected = [part[:, :200] for part in x.cpu().sort(descending=True, stable=True)]
    given = from_both(lambda: list(x.topk(200, sorted=False)))
    assert_same_bits([part.cpu() for part in given], expected, strides=False)


def test_only_a_call_that_combines_elements_on_atens_kernel_warns(invariant):
    x = torch.randn(4, 100, device="cuda")
    x[:, :1].sum(1), x[:0].softmax(1), x[0, 0].cumsum(0), x[:, :1].sort(), x.topk(0)
    with pytest.warns(NativeOpsWarning, match="float64 is not supported .not batch-invariant"):
        x.double().softmax(1)
