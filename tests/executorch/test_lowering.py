"""Without `native_decomp_table`, our overrides leave no mark on a program lowered for the edge."""

import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

import native_core

OVERRIDDEN = ("clone", "sum.dim_IntList", "mean.dim", "amax", "topk")


@pytest.fixture(scope="module", autouse=True)
def matching_overrides():
    """Beside the installed packages' own, at the CPU key, where they match every call here."""
    for name in OVERRIDDEN:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        native_core.register_op_override("edge_test", "aten", name, "CPU", lambda *a, **k: True, op)
    assert "topk" in native_core.get_dsl_operations("cutedsl")
    yield
    native_core.edge_test.disable()


class Call(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def lower(fn, x):
    """The ExecuTorch program of `fn`, whose eager form must run on the override."""
    assert any(record.backend == "edge_test" for record in native_core.explain(fn, x))
    exported = torch.export.export(Call(fn), (x,))
    edge = to_edge_transform_and_lower(exported, partitioner=[VulkanPartitioner()])
    return edge.to_executorch()


def delegates_and_ops(program):
    (plan,) = program.executorch_program.execution_plan
    return [delegate.id for delegate in plan.delegates], [op.name for op in plan.operators]


def assert_matches_float64(fn, x):
    # The wheel cannot run a delegate, so the eager module stands in for it.
    with native_core.disabled():
        expected = fn(x.double())
    torch.testing.assert_close(Call(fn)(x), expected.float())


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(17,), (3, 5, 8), (2, 3, 4, 8)])
def test_clone_is_absorbed_into_the_delegate(shape):
    x = sample(*shape)
    assert delegates_and_ops(lower(torch.clone, x)) == (["VulkanBackend"], [])
    assert_matches_float64(torch.clone, x)


@pytest.mark.parametrize("reduction", [torch.sum, torch.mean, torch.amax])
def test_last_dim_reductions_are_still_delegated(reduction):
    def fn(x):
        return reduction(x, -1, keepdim=True)

    x = sample(4, 6, 32)
    assert delegates_and_ops(lower(fn, x)) == (["VulkanBackend"], [])
    assert_matches_float64(fn, x)


def test_topk_stays_a_portable_op_that_equals_eager():
    def fn(x):
        return tuple(torch.topk(x, 5))

    x = sample(4, 100)
    program = lower(fn, x)
    assert delegates_and_ops(program) == ([], ["aten::topk"])
    loaded = Runtime.get().load_program(program.buffer)
    values, indices = loaded.load_method("forward").execute([x])
    assert values.equal(fn(x)[0]) and indices.equal(fn(x)[1])
