"""The conformance suite, on each kernel and each op, and what else only a GPU can show."""

import pytest
import torch

import native_core
from native_core.kit.conformance import Conformance
from native_core.kit.replaying import in_both, replays
from native_core.plugin import Workload
from native_core.routing.startup import active_registry
from native_core.tools.report.collect import Report
from native_ops_pointwise.ops import OPS

pytestmark = pytest.mark.gpu


class TestPointwise(Conformance):
    ops = OPS
    samples = [
        Workload("vectors", (70, 64), "bfloat16", "x * w", setup="w = like(x.shape[1])"),
        Workload("elements", (70, 33), "float32", "x / n", setup="n = like(len(x), 1)"),
        Workload("tiles", (64, 200), "float16", "x - y", setup="y = like(*x.shape[::-1]).t()"),
        Workload("alpha", (9, 64), "float32", "x.add(y, alpha=0.3)", setup="y = x.half()"),
        Workload("number", (70, 64), "bfloat16", "x * 0.3", setup="x = x[:, 8:]"),
        Workload("cat", (70, 64), "float32", "torch.cat([x, y], 1)", setup="y = x.half()"),
    ]
    errors = [
        Workload("", (4, 6), "float32", call)
        for call in (
            "x + x[:3]",
            "x[0].mul_(x)",
            "x[0].copy_(x)",
            "x[:1].expand(4, 6).add_(x)",
            "x[:1].expand(4, 6).copy_(x)",
            "x.add_(x[0])",
            "x[:3].copy_(x[1:].view(6, 3).t())",
            "x.view(-1)[1:].mul_(x.view(-1)[0:1].expand(23)[:22])",
            "x.add(x[0], alpha=True)",
            "x.add(x[0], alpha=1j)",
            "x.add(x[0], alpha=1e300)",
            "x + x[0].cpu()",
            "x * x[0, 0].cpu()",
            "x.t() * 1.5",
            "x[:1].expand(4, 6).mul_(1.5)",
            "torch.mul(x[:, 1:], 1.5, out=x.new_empty(4, 5, dtype=torch.int32))",
            "x[:, 1:] * (2**60 + 2**36 + 1)",
            "x.t().int() * x[:, 0].int()",
            "x.div(x[0], rounding_mode='floor')",
            "x.clone().copy_(torch._neg_view(x[0]))",
            "x.cfloat().t().conj().contiguous()",
            "x.t().cpu()",
            "x[:0].t() + x[0, :1]",
            "torch.cat([x.t(), x], 0)",
            "torch.cat([x.t(), x[0]], 0)",
            "torch.cat([x.t(), x.t()], 2)",
            "torch.cat([x[0, 0], x[0, 1].half()])",
            "torch.cat([x.t()] * 9)",
        )
    ]
    opinfo = ["add", "sub", "mul"]


def test_a_new_alpha_is_replayed(force):
    x, y = torch.randn(64, 64, device="cuda"), torch.randn(64, device="cuda")
    in_both(lambda: x.add(y, alpha=0.5))
    before, results = replays(), [x.add(y, alpha=step / 7) for step in range(20)]
    assert replays() == before + 20
    with native_core.disabled():
        assert all(torch.equal(results[step], x.add(y, alpha=step / 7)) for step in range(20))


def test_a_copy_leaves_a_copy_on_write_sibling(force):
    sibling, source = torch.zeros(64, 64, device="cuda"), torch.randn(64, 64, device="cuda").t()
    assert torch.equal(in_both(lambda: sibling._lazy_clone().copy_(source)), source)
    assert not sibling.any()


def test_another_ops_own_copy_runs_on_ours(ours):
    ours(torch.softmax, torch.randn(300, 200, device="cuda").t(), 1)


def test_offsets_up_to_2_to_the_31(ours):
    x = torch.zeros(2**15 - 3, 2**16, dtype=torch.bfloat16, device="cuda")
    x[-1, -64:] = torch.arange(64, device="cuda")
    for view in x[:, -64:], x[:, -63:], x[:, -64:].t():
        assert ours(view.contiguous).sum(dtype=torch.float32) == 63 * 32


def test_a_model_trains_to_the_same_bits():
    def gradient():
        x = start.clone().requires_grad_()
        heads = (weight * x.float()).bfloat16().view(8, 512, 8, 64).transpose(1, 2)
        turned = torch.cat((-heads[..., 32:], heads[..., :32]), -1) * angles + heads
        turned.transpose(1, 2).reshape(start.shape).backward(start)
        return x.grad

    start = torch.randn(8, 512, 512, device="cuda").bfloat16()
    weight, angles = torch.randn(512, device="cuda"), start[0, :, :64].cos()
    with native_core.disabled():
        expected = gradient()
    assert sum(bool(record.kernel) for record in native_core.explain(gradient)) >= 5
    assert torch.equal(gradient(), expected) and torch.equal(gradient(), expected)


def test_keys_follow_queries():
    def turned(x):
        return torch.cat((-x[..., 32:], x[..., :32]), -1) * angles + x

    queries, keys = (torch.randn(1, 1100, n, 64, device="cuda").transpose(1, 2) for n in (32, 2))
    angles = torch.randn(1100, 64, device="cuda")
    with native_core.disabled():
        expected = turned(keys)
    assert native_core.explain(turned, keys) == []
    turned(queries)
    assert len(native_core.explain(turned, keys)) == 3
    assert torch.equal(in_both(lambda: turned(keys)), expected)


def test_a_report_has_the_saving_of_a_follower():
    x, report = torch.randn(4096, 1024, device="cuda").bfloat16(), Report(active_registry())
    with report.watching():
        x * x[0], x[:2000] * x[0]
    calls = report.document()["calls"]
    assert len(calls) == 2 and all(call["saved_ms"] > 0.2 * call["gpu_ms"] for call in calls)
