"""A tensor whose storage was freed or shrunk, as FSDP and offloading do, never reaches a kernel.

Where aten does not check, it reads the missing memory. So these storages lack only their last byte,
which the allocator's padding covers, unless aten is known to raise.
"""

from functools import partial

import pytest
import torch

import native_core
from native_core.kit.replaying import in_gate, replays
from native_core.plugin import register_op_override

REASON = "a tensor's storage is freed, or too small for it"


def shrink(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - 1)


def ones(*shape):
    return torch.ones(shape)


# Each gives a call, and the tensor that will lose memory.
CALLS = {
    "an input": lambda: (partial(torch.cumsum, x := ones(4, 8), 1), x),
    "an input with an offset": lambda: (partial(torch.cumsum, x := ones(4, 8)[2:], 1), x),
    "an input with gaps": lambda: (partial(torch.cumsum, x := ones(4, 8)[:, 1::2], 1), x),
    "an input that is written": lambda: (partial(torch.Tensor.cumsum_, x := ones(4, 8), 1), x),
    "out=": lambda: (partial(torch.neg, ones(4, 8), out=(out := ones(4, 8))), out),
    "one of a list": lambda: (partial(torch.cat, [ones(8), x := ones(32)]), x),
    "an argument of a boxed op": lambda: (
        partial(torch._cummax_helper, ones(32), values := ones(32), ones(32).long(), 0),
        values,
    ),
}


@pytest.mark.parametrize("is_recorded", [False, True], ids=["first call", "after a replay"])
@pytest.mark.parametrize("name", list(CALLS))
def test_a_storage_that_is_too_small_is_declined(toy, name, is_recorded):
    call, tensor = CALLS[name]()
    if is_recorded:
        in_gate(call)
    size = tensor.untyped_storage().nbytes()
    shrink(tensor)
    toy.launches.clear()
    for _ in range(3):
        try:
            call()
        except RuntimeError as error:  # aten's, where it checks
            assert "storage" in str(error)
    assert not toy.launches
    assert any(reasons.get(REASON) == 3 for reasons in native_core.stats()["declined"].values())

    tensor.untyped_storage().resize_(size)
    in_gate(call)  # no decline was remembered


def test_a_freed_weight_gets_atens_error(toy):
    x, saved, weight = ones(4, 8), ones(4, 1), ones(8)
    backward = torch.ops.aten.native_layer_norm_backward
    call = partial(backward, x, x, [8], saved, saved, weight, None, [True, False, False])
    in_gate(call)
    weight.untyped_storage().resize_(0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not allocated"):
            call()


def test_a_plan_that_python_remembers_is_not_used(toy):
    x = ones(4, 8)
    assert native_core.explain(x.cumsum, 1)[0].kernel == "rows"
    shrink(x)
    assert native_core.explain(x.cumsum, 1)[0].reason == REASON


def test_a_view_of_what_is_left_and_an_empty_out_are_taken(toy):
    x = ones(4, 8)
    left = x[:3]
    shrink(x)
    assert in_gate(partial(left.cumsum, 1))[2].tolist() == list(range(1, 9))
    before = replays()
    for _ in range(3):
        assert torch.neg(left, out=torch.empty(0)).eq(-1).all()
    assert replays() == before + 2


def test_a_plug_in_is_protected_too(registry):
    calls = []

    def dot(x, y):
        calls.append(y)
        return torch.zeros(())

    register_op_override("mydsl", "aten", "dot", "CPU", lambda x, y: True, dot)
    x, y = ones(8), ones(8)
    assert x.dot(y) == 0
    y.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        x.dot(y)
    assert len(calls) == 1


def test_a_plug_in_still_gets_tensors_that_have_no_storage(registry):
    register_op_override("mydsl", "aten", "neg", "SparseCPU", lambda x: True, lambda x: ones(1))
    assert ones(2, 2).to_sparse().neg().tolist() == [1]
