from pathlib import Path

import pytest
import torch
from torch.export import Dim, default_decompositions, export

import native_core
from native_core import native_decomp_table

pytestmark = pytest.mark.usefixtures("registry")

aten = torch.ops.aten
X = torch.arange(24.0).view(4, 6).sin()


class Call(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def top2(x):
    return tuple(x.topk(2))


def lowered(fn, table=None, **options):
    table = native_decomp_table() if table is None else table
    return export(Call(fn), (X,), **options).run_decompositions(table)


def ops(program):
    targets = (node.target for node in program.graph.nodes)
    return [str(target) for target in targets if isinstance(target, torch._ops.OpOverload)]


def test_the_table_is_the_defaults_with_ours_on_top(override):
    override("topk")
    override("silu")
    defaults, table = default_decompositions().materialize(), native_decomp_table()
    assert set(table) == {*defaults, aten.topk.default}
    assert table[aten.silu.default] is not defaults[aten.silu.default]
    assert set(native_decomp_table(overrides_only=True)) == {aten.topk.default, aten.silu.default}


def test_entries_follow_the_switches(override):
    override()
    earlier = native_decomp_table()
    with native_core.mydsl.disabled():
        assert native_decomp_table(overrides_only=True) == {}
        assert ops(lowered(top2, earlier)) == ["aten.topk.default"]
    assert list(native_decomp_table(overrides_only=True)) == [aten.topk.default]


def test_a_match_becomes_our_op_without_starting_the_runtime(override):
    started = []
    calls = override(try_initialize_runtime=lambda: not started.append(1))
    program = lowered(top2)
    assert ops(program) == ["_native_ops.aten__topk__default.default"]
    assert not started and not calls

    assert program.module()(X)[1].equal(X.argsort(descending=True)[:, :2])
    assert started and len(calls) == 1
    with native_core.mydsl.disabled():
        assert program.module()(X)[0].equal(X.sort(descending=True)[0][:, :2])
    assert len(calls) == 1


@pytest.mark.parametrize("cond", [lambda *a: False, lambda x, *a: x.abs().sum().item() > 0])
def test_a_cond_that_is_false_or_raises_gets_the_default(override, cond):
    def fn(x):
        return top2(torch.nn.functional.silu(x))

    expected = ops(lowered(fn, default_decompositions()))
    override("topk", cond=cond)
    override("silu", cond=cond)
    assert ops(lowered(fn)) == expected
    assert "aten.topk.default" in expected and "aten.silu.default" not in expected


def test_another_devices_override_does_not_match(registry):
    native_core.register_op_override("mydsl", "aten", "topk", "CUDA", lambda *a: True, top2)
    assert ops(lowered(top2)) == ["aten.topk.default"]


def test_numbers_and_mutation_stay_plain(override):
    for op in ("add.Tensor", "mul_.Tensor"):
        override(op)
    program = lowered(lambda x: (x + 1.5).mul_(x) + x)
    ours = "_native_ops.aten__add__Tensor.default"
    assert ops(program) == ["aten.add.Tensor", "aten.mul.Tensor", ours]
    assert program.module()(X).equal((X + 1.5) * X + X)


@pytest.mark.parametrize("strict", [False, True])
def test_a_cond_on_symbolic_sizes_adds_no_guard(override, strict):
    calls = override(cond=lambda x, k: x.shape[-1] % 2 == 0 and int(x.shape[0]) < 5)
    sizes = ({0: Dim("rows", min=2), 1: Dim("n", min=3)},)
    plain = lowered(top2, default_decompositions(), dynamic_shapes=sizes, strict=strict)
    program = lowered(top2, dynamic_shapes=sizes, strict=strict)

    def guards(program):
        value = next(iter(program.graph.nodes)).meta["val"]
        return len(value.fake_mode.shape_env.guards), str(list(program.range_constraints.values()))

    assert "_native_ops.aten__topk__default.default" in ops(program)
    assert guards(program) == guards(plain)
    for shape in ((3, 10), (9, 7)):  # the second fails the cond when it runs
        x = torch.randn(shape)
        assert program.module()(x)[0].equal(x.sort(descending=True)[0][:, :2])
    assert len(calls) == 1


def test_our_op_is_differentiable_and_compiles(override):
    calls = override()
    module = lowered(top2).module()
    for fn in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        x = X.clone().requires_grad_()
        values, indices = fn(x)
        values.sum().backward()
        assert x.grad.equal(torch.zeros_like(X).scatter(1, indices, 1.0))
        assert fn(X)[0].equal(values)
    assert len(calls) == 4


def test_only_real_ops_have_a_twin():
    assert torch.ops._native_ops.aten____lshift____Scalar(torch.tensor(1), 3) == 8
    for name in ("aten__no_such_op__default", "anything", "__wrapped__"):
        assert not hasattr(torch.ops._native_ops, name)


def test_a_saved_program_runs_in_a_fresh_process(override, python, tmp_path):
    override()
    sizes = ({0: Dim("rows"), 1: Dim("n", min=3)},)
    torch.export.save(lowered(top2, dynamic_shapes=sizes), tmp_path / "top2.pt2")
    python.code("""
        import torch
        program = torch.export.load("top2.pt2")
        assert "_native_ops" in program.graph_module.code
        module, x = program.module(), torch.randn(7, 11)
        assert module(x)[1].equal(x.topk(2)[1])  # nothing overrides it here

        import native_core
        marked = lambda x, k: (x[:, :k] * 0, x[:, :k].long())
        native_core.register_op_override("other", "aten", "topk", "CPU", lambda *a: True, marked)
        assert not module(x)[0].any()
    """)


def test_a_program_that_the_first_release_exported_loads_and_runs(python):
    """In a new process, where nothing has defined its ops."""
    source = """
        import sys, torch
        program = torch.export.load(sys.argv[1])
        assert str(program.graph).count("torch.ops._native_ops.") == 4
        x = torch.randn(9, 6)
        expected = *x.topk(3), x.var(1), x.sum(0), *x.max(1)
        torch.testing.assert_close(program.module()(x), expected)
    """
    python.code(source, Path(__file__).with_name("stored") / "version1.pt2")
