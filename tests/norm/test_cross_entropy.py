"""Cross-entropy on the GPU: stock's results, and everything that works on stock's."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import native_core
from native_core.kit.conformance import Conformance
from native_core.kit.replaying import assert_same_bits, in_gate, replays
from native_core.plugin import Workload, settings
from native_ops_norm.ops import OPS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("force")]

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Our own ops that a loss and its gradient are made with, in either way.
WAYS = {"class_losses", "logit_gradient"}, {"loss_and_gradient", "scale_counted_rows_"}

_TARGETS = "t = (torch.arange(x[:, 0].numel(), device=x.device) % 7).view_as(x[:, 0]); "
_GRADIENT = "torch.ops.native_ops.logit_gradient(g, x, t, None, None, g, 1, 3, 0.0)"
_BOTH = "torch.ops.native_ops.loss_and_gradient(x, t, 3, torch.float32)"


class TestLosses(Conformance):
    ops = [op for op in OPS if "loss" in op.aliases]
    samples = [
        Workload(name, shape, dtype, call, setup=_TARGETS + "g = x.new_ones(())")
        for name, shape, dtype, call in (
            ("pixels", (2, 9, 30, 40), "float32", "aten.nll_loss2d_forward(x, t, None, 1, 3)"),
            ("rows", (40, 1001), "bfloat16", _GRADIENT),
            ("both", (40, 1001), "bfloat16", _BOTH),
            ("columns", (2, 40, 64), "float32", _GRADIENT),
        )
    ]
    errors = [
        Workload("", (2, 7, 3, 3), "float32", call, setup=_TARGETS + "x.requires_grad_()")
        for call in (
            "F.cross_entropy(x, t[:1])",
            "F.cross_entropy(x, t[:, :2])",
            "F.cross_entropy(x, t.int())",
            "F.cross_entropy(x, t.cpu())",
            "F.cross_entropy(x, t, x.new_ones(6))",
            "F.cross_entropy(x, t, x.new_ones(7).double())",
            "F.cross_entropy(x, t, x.new_ones(7).requires_grad_())",
            "F.cross_entropy(x, t, label_smoothing=1.5)",
            "F.cross_entropy(x[:0], t[:0])",
            "F.nll_loss(x, t[:, :2])",
        )
    ]
    opinfo = ["nn.functional.nll_loss"]


def draw(shape, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    logits = (3 * torch.randn(shape, device="cuda")).to(dtype)
    return logits, torch.randint(shape[1], (shape[0], *shape[2:]), device="cuda")


def step(logits, target, *args, grad=None, **options):
    logits = logits.detach().requires_grad_()
    loss = F.cross_entropy(logits, target, *args, **options)
    return loss.detach(), *torch.autograd.grad(loss, logits, grad)


def fused(call):
    """Its result from Python, where each op is checked. The gate must give the same bits."""
    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "check", True)
        records = native_core.explain(lambda: results.append(call()))
    taken = {record.op.rpartition(":")[2] for record in records if record.kernel}
    (way,) = (way for way in WAYS if way <= taken)
    assert "cross_entropy_loss" in taken
    call()
    before = replays()
    assert_same_bits(call(), results[0])
    assert replays() >= before + len(way) + ("class_losses" in way)  # and its log_softmax
    return results[0]


def unfused(call):
    with native_core.operations_disabled("cross_entropy_loss.default"):
        return call()


@pytest.mark.parametrize("seed", range(48))
def test_sweep(seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    rows = rng.choice([1, 7, 1500]), rng.choice([2, 5, 33, 1000, 4099])
    pixels = rng.choice([1, 3]), rng.choice([2, 21, 150]), *rng.choice([(37,), (24, 40), (3, 5, 7)])
    logits, target = draw(rng.choice([rows, pixels]), dtype, seed)
    if rng.random() < 0.4:
        logits = logits.movedim(1, -1).contiguous().movedim(-1, 1)
    ignored, is_cast = rng.choice([-100, 1, 255]), rng.random() < 0.4
    target.view(-1)[0], target.view(-1)[1::5] = 0, ignored
    loss_dtype = torch.float32 if is_cast else dtype
    weight = torch.rand(logits.shape[1], device="cuda").add(0.1).to(loss_dtype)
    reduction, smoothing = rng.choice(["none", "mean", "sum"]), rng.choice([0.0, 0.0, 0.1])
    grad = torch.randn(target.shape if reduction == "none" else (), device="cuda").to(loss_dtype)
    grad.view(-1)[2::3] = 0
    weight = rng.choice([None, weight])
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    call = torch.autocast("cuda", torch.bfloat16, is_cast)(
        partial(step, logits, target, weight, grad=grad, **options)
    )

    before, ours, theirs = logits.clone(), fused(call), unfused(call)
    assert_same_bits(logits, before)
    assert [(t.dtype, t.stride()) for t in ours] == [(t.dtype, t.stride()) for t in theirs]
    is_early = logits.dim() == 2 and dtype != torch.float16
    if not (smoothing or (reduction == "mean" and (weight is not None or is_early))):
        assert_same_bits(ours[reduction != "none" :], theirs[reduction != "none" :])
    doubled = [t if t is None else t.double() for t in (logits, weight, grad)]
    truth = step(doubled[0], target, doubled[1], grad=doubled[2], **options)[1]
    errors = [(result[1] - truth).abs().max() for result in (ours, theirs)]
    assert errors[0] <= 2 * errors[1] + 4 * torch.finfo(dtype).eps * truth.abs().max()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(1, 2), (1500, 33), (2100, 1000), (9, 4100), (5, 50257), (7, 151936), (3, 1000002)],
    ids=str,
)
def test_a_mean_has_the_same_loss_whenever_its_gradient_is_made(dtype, shape):
    logits, target = draw(shape, dtype)
    target[1::3] = -100
    for view in (
        logits,
        torch.cat([logits, logits], 1)[:, 1 : shape[1] + 1],
        logits.t().contiguous().t(),
    ):
        for grad in None, logits.new_tensor(-0.375):
            loss, found = fused(partial(step, view, target, grad=grad))
            late_loss, late = step(view, target, logits.new_ones(shape[1]), grad=grad)
            truth = step(view.double(), target, grad=grad if grad is None else grad.double())[1]
            assert_same_bits(loss, late_loss)
            assert found.stride() == late.stride() and not found[1::3].any()
            errors = [(result - truth).abs().max() for result in (found, late)]
            assert errors[0] <= 2 * errors[1] + 4 * torch.finfo(dtype).eps * truth.abs().max()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 3), (70, 9), (33, 1031), (7, 4096), (50000, 33), (700, 50257)], ids=str
)
def test_only_the_rows_that_count_are_scaled(ours, dtype, is_float, shape):
    values, target = draw(shape, dtype)
    target[1::3], values[1::3] = -100, 0
    target = torch.stack([target, target], 1)[:, 0] if is_float else target

    def scale(factor):
        """Between two rows that it must not touch, and so at any alignment."""
        padded = F.pad(values, (0, 0, 1, 1), value=7)
        torch.ops.native_ops.scale_counted_rows_(padded[1:-1], factor, target, -100)
        return padded

    for number in 1, -1 / 3, 0, -torch.inf, torch.nan:
        factor = torch.tensor(number, dtype=torch.float32 if is_float else dtype, device="cuda")
        expected = torch.where(target[:, None] == -100, values, values * factor.to(dtype))
        expected = F.pad(expected, (0, 0, 1, 1), value=7)
        torch.testing.assert_close(ours(scale, factor), expected, rtol=0, atol=0, equal_nan=True)


def test_a_mean_hands_over_the_gradient_that_it_made():
    logits, target = draw((2048, 8192))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(logits, target)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes


def test_opinfo(monkeypatch):
    pytest.importorskip("expecttest")
    from native_core.torch_private.testing import opinfos

    (info,) = (info for info in opinfos() if info.name == "nn.functional.cross_entropy")
    before = native_core.stats()["accepted"].get("cross_entropy_loss", {}).get("fused", 0)
    for sample in info.sample_inputs("cuda", torch.float32, requires_grad=True):
        results = []
        for switch in native_core.disabled, torch.enable_grad:
            with switch():
                loss = info.op(sample.input, *sample.args, **sample.kwargs)
                results.append((loss, *torch.autograd.grad(loss.sum(), sample.input)))
        torch.testing.assert_close(*results, equal_nan=True)
    assert native_core.stats()["accepted"]["cross_entropy_loss"]["fused"] > before


@pytest.mark.parametrize("shape", [(6, 300), (2, 5, 8, 8)], ids=str)
class TestHardInputs:
    def test_logits_of_minus_infinity(self, shape):
        logits, target = draw(shape)
        logits[:, 2:] = -torch.inf
        assert all(t.isfinite().all() for t in fused(partial(step, logits, target % 2)))

    @pytest.mark.parametrize("smoothing", [0.0, 0.1])
    def test_every_target_is_ignored(self, shape, smoothing):
        logits, target = draw(shape)
        loss, grad = fused(partial(step, logits, target.fill_(-100), label_smoothing=smoothing))
        assert loss.isnan() and not grad.any()
        assert not step(logits, target, grad=loss, label_smoothing=smoothing)[1].any()

    @pytest.mark.parametrize("factor", [torch.inf, torch.nan])
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_an_incoming_gradient_that_is_not_finite(self, shape, dtype, factor):
        logits, target = draw(shape, dtype)
        target.view(-1)[::2] = -100
        call = partial(step, logits, target, grad=logits.new_tensor(factor))
        with native_core.disabled():
            _, expected = call()
        _, found = fused(call)
        assert not found.movedim(1, -1)[target == -100].any()
        assert torch.equal(found.isfinite(), expected.isfinite())

    def test_an_expanded_gradient_and_strided_targets(self, shape):
        logits, target = draw(shape)
        target = torch.stack([target, target + 999], -1)[..., 0]
        grad = torch.ones((), device="cuda").expand(target.shape)
        call = partial(step, logits, target, grad=grad, reduction="none")
        assert_same_bits(fused(call), unfused(call))


def test_more_than_2_to_the_31_logits():
    logits = torch.zeros(16400, 2**17, dtype=torch.bfloat16, device="cuda")
    target = torch.full([len(logits)], 2**17 - 1, device="cuda")
    _, grad = in_gate(partial(step, logits, target, reduction="sum"))
    assert grad[-1, -1] == -1 and torch.equal(grad[-1], grad[0])
    _, grad = in_gate(partial(step, logits, target, grad=logits.new_tensor(2)))
    assert grad[-1, -1] == logits.new_tensor(-2 / len(logits)) and torch.equal(grad[-1], grad[0])


@pytest.mark.parametrize("shape", [(2048, 8192), (4, 64, 256, 256)], ids=str)
def test_the_peak_is_two_tensors(shape):
    logits, target = draw(shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(logits, target, label_smoothing=0.1)
    assert torch.cuda.max_memory_allocated() - before < 2.1 * logits.nbytes


def with_retained_graph(x, loss):
    result = loss(x)
    return [torch.autograd.grad(result, x, retain_graph=True)[0] for _ in range(2)]


def after_changing_the_logits_and_the_loss(x, loss):
    result = loss(logits := x * 1)
    logits.zero_(), result.div_(4)
    return torch.autograd.grad(result, x)


def kept_and_then_freed(x, loss):
    result = loss(x)
    (3 * result).backward(retain_graph=True), (5 * result).backward()
    return x.grad


def twice(x, loss):
    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def on_the_cpu_meanwhile(x, loss):
    with torch.autograd.graph.save_on_cpu():
        return torch.autograd.grad(loss(x), x)


def under_autocast_throughout(x, loss):
    with torch.autocast("cuda", torch.float16):
        return (result := loss(x.half())), *torch.autograd.grad(1024 * result, x)


def in_a_graph(x, loss):
    def gradient():
        return torch.autograd.grad(loss(leaf := x.detach().requires_grad_()), leaf)

    gradient()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = gradient()
    graph.replay()
    return result[0].clone()


FUSED_USES = {
    **{use.__name__: use for use in (with_retained_graph, after_changing_the_logits_and_the_loss)},
    **{use.__name__: use for use in (kept_and_then_freed, twice, under_autocast_throughout)},
    "in_a_graph": in_a_graph,
    "reentrant": lambda x, f: checkpoint(f, x, use_reentrant=True).backward() or x.grad,
    "batched": lambda x, f: torch.autograd.grad(f(x), x, x[0, :3].detach(), is_grads_batched=True),
    "jacobian": lambda x, f: torch.autograd.functional.jacobian(f, x, vectorize=True),
}
OTHER_USES = {
    "checkpoint": lambda x, f: torch.autograd.grad(checkpoint(f, x, use_reentrant=False), x),
    "on_the_cpu_meanwhile": on_the_cpu_meanwhile,
    "func.grad": lambda x, f: torch.func.grad(f)(x),
    "jvp": lambda x, f: torch.func.jvp(f, (x,), (x,)),
    "vmap": lambda x, f: torch.autograd.grad(torch.vmap(f)(x[None]).sum(), x),
    "compile": lambda x, f: torch.autograd.grad(torch.compile(f, backend="aot_eager")(x), x),
}


@pytest.mark.parametrize("name", [*FUSED_USES, *OTHER_USES])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_what_works_on_stock(name, reduction):
    logits, target = draw((32, 300))
    use = (FUSED_USES | OTHER_USES)[name]

    def loss(x):
        return F.cross_entropy(x, target, reduction=reduction) / (32 if reduction == "sum" else 1)

    with native_core.disabled():
        expected = use(logits.clone().requires_grad_(), loss)
    results = []
    records = native_core.explain(lambda: results.append(use(logits.requires_grad_(), loss)))
    assert name in OTHER_USES or "fused" in {record.kernel for record in records}
    tolerance = 1e-2 if "autocast" in name else 1e-5
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance / 100)


def test_an_exported_program_has_only_atens_ops():
    logits, target = draw((32, 300))
    program = torch.export.export(torch.nn.CrossEntropyLoss(), (logits.requires_grad_(), target))
    assert "native_ops" not in str(program.run_decompositions().graph)
    torch.testing.assert_close(program.module()(logits, target), step(logits, target)[0])


def test_loss_parallel(python):
    python.code(
        """
        import torch, torch.distributed as dist, torch.nn.functional as F
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from torch.distributed.tensor.parallel import loss_parallel

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        x, t = torch.randn(32, 300, device="cuda"), torch.randint(300, (32,), device="cuda")
        mesh = init_device_mesh("cuda", (1,))
        sharded = distribute_tensor(x, mesh, [Shard(1)], src_data_rank=None)
        with loss_parallel():
            F.cross_entropy(sharded.requires_grad_(), t).backward()
        (grad,) = torch.autograd.grad(F.cross_entropy(x.requires_grad_(), t), x)
        torch.testing.assert_close(sharded.grad.to_local(), grad)
        """,
        NATIVE_OPS_FORCE="1",
    )


@pytest.mark.parametrize("target", [300, -1])
def test_a_target_out_of_range_is_a_device_assert(python, target):
    done = python.code(
        f"""
        import torch
        x = torch.randn(4, 300, device="cuda", requires_grad=True)
        print(torch.nn.functional.cross_entropy(x, torch.full([4], {target}, device="cuda")).item())
        """,
        returncode=1,
        NATIVE_OPS_FORCE="1",
    )
    assert "a target is not one of the classes" in done.stderr
    assert "device-side assert" in done.stderr


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_loss_of_pixels_repeats_in_deterministic_mode(deterministic, dtype, monkeypatch):
    monkeypatch.setattr(settings, "force", False)
    logits, target = draw((2, 21, 100, 100), dtype)
    weight = torch.rand(21, device="cuda").to(dtype)
    first = step(logits, target, weight)
    assert_same_bits(in_gate(partial(step, logits, target, weight)), first)
    assert_same_bits(in_gate(partial(F.nll_loss, logits.log_softmax(1), target, weight)), first[0])
