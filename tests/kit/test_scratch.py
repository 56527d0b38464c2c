"""`Part` and `Zero`: typed views into one allocation of scratch, and the step that clears one."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
import toy_ops
from toy_ops import Toy, array

from native_core.kit.plan import Allocate, Copy, Launch, Output, Part, Plan, Scratch, Zero
from native_core.kit.replaying import in_gate, in_python, replays
from native_core.plugin import NativeOpsWarning

POOL, FLOATS, COUNTS = map(Scratch, range(3))


@pytest.fixture
def pooled(simulate, monkeypatch):
    """`neg` copies its input to the floats, and clears the counts that follow them."""
    pooled = SimpleNamespace(seen=[], offset=lambda n: 8 * n, of=POOL, cleared=COUNTS)

    def plan(at, x):
        n = x.numel
        scratch = [
            Allocate([16 * n], "uint8"),
            Part(POOL, 0, x.shape, "float32"),
            Part(pooled.of, pooled.offset(n), [n], "int64"),
        ]
        steps = [
            Launch(Toy("soil"), [POOL, 16 * n]),
            Copy(FLOATS, x),
            Zero(pooled.cleared or x),
            Launch(Toy("finish"), [POOL, FLOATS, COUNTS, Output(0), n]),
        ]
        return Plan("pooled", [Allocate(x.shape, x.dtype)], steps, scratch)

    def soil(pool, size):
        array(pool, size, kind=ctypes.c_uint8)[:] = 1

    def finish(pool, floats, counts, out, n):
        gap = array(pool + 4 * n, 4 * n, kind=ctypes.c_uint8)
        total = array(counts, n, kind=ctypes.c_int64).sum()
        pooled.seen.append((floats - pool, counts - pool, total, gap.sum()))
        toy_ops.scale(floats, out, n, -1)

    monkeypatch.setattr(toy_ops, "plan_neg", plan)
    kernels = {"soil": soil, "finish": finish}
    simulate([toy_ops.op("neg")], lambda spec, arguments: kernels[spec.name](*arguments))
    return pooled


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_parts_lie_where_the_plan_says_and_only_one_is_cleared(pooled, run):
    for rows in 2, 5, 3:
        x = torch.rand(3, rows).t()
        assert run(x.neg).equal(0 - x)
        assert pooled.seen[-1] == (0, 8 * x.numel(), 0, 4 * x.numel())
    assert replays() == (5 if run is in_gate else 0)


@pytest.mark.parametrize(
    "fault, words",
    [
        ({"offset": lambda n: 8 * n + 8}, "inside an allocation"),
        ({"offset": lambda n: -8}, "inside an allocation"),
        ({"offset": lambda n: 4}, "aligned"),
        ({"of": FLOATS}, "inside an allocation"),
        ({"cleared": None}, "only reads"),
    ],
)
def test_a_faulty_part_or_zero_warns_and_falls_back(pooled, fault, words):
    vars(pooled).update(fault)
    with pytest.warns(NativeOpsWarning, match=words):
        assert torch.ones(4).neg().tolist() == [-1] * 4
    assert not pooled.seen


def test_the_gate_tests_the_bounds_again_at_each_size(pooled):
    pooled.offset = lambda n: 32
    in_gate(torch.ones(4).neg)
    with pytest.warns(NativeOpsWarning, match="inside an allocation"):
        torch.ones(3).neg()
    assert len(pooled.seen) == 2
