"""Ops on hundreds of tensors. The optimiser's plans lie at the CPU key, with kernels in NumPy."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toy_ops import array

import native_core
from native_core.kit.replaying import in_gate, in_python, replays

H100 = pytest.importorskip("native_cutedsl.device").H100
OPS = pytest.importorskip("native_ops_optim.ops").OPS

ADAM = {
    "lr": 0.1,
    "beta1": 0.9,
    "beta2": 0.99,
    "weight_decay": 0,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
}


@pytest.fixture
def kernels(simulate, force):
    """`tables` has each one that was uploaded, and the kernels named in `failing` fail."""
    state = SimpleNamespace(tables=[], failing=set())

    def execute(spec, arguments):
        name = type(spec).__name__
        if name in state.failing:
            return True
        if name == "UploadSpec":
            state.tables.append(array(*arguments[1:], kind=ctypes.c_int64).tolist())
            return False
        length, table = arguments[1], state.tables[-1]
        sizes = np.diff(table[: length + 1]).tolist()
        tensors = [
            array(*pair) for pair in zip(table[length + 1 :], sizes, strict=False) if pair[1]
        ]
        if name == "ScaleSpec":
            for tensor in tensors:
                tensor *= array(arguments[-1], 1)
        elif name == "NormsSpec":
            array(arguments[-1], length, 4)[:, 0] = list(map(np.linalg.norm, tensors))

    simulate(OPS, execute, "cutedsl", H100)
    return state


def ones(*lengths):
    return [torch.ones(length) for length in lengths]


def adam_lists(*lengths):
    return [*(ones(*lengths) for _ in range(4)), [], ones(*[()] * len(lengths))]


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_a_launch_gets_the_sizes_and_the_addresses_of_every_list(kernels, run):
    lists = adam_lists(5, (2, 3), 1)
    lists[1][0] = torch.ones(9)[3:8]
    run(lambda: torch._fused_adamw_(*lists, **ADAM))
    assert kernels.tables[-1] == [0, 5, 11, 12, *(t.data_ptr() for own in lists for t in own)]


def test_one_recording_serves_lists_of_any_length_and_any_learning_rate(kernels):
    torch._fused_adam_(*adam_lists(5, 6), **ADAM)
    before = replays()
    for count in range(1, 400, 40):
        torch._fused_adam_(*adam_lists(*range(2, count + 2)), **ADAM | {"lr": 1 / count})
        assert len(kernels.tables[-1]) == 1 + 6 * count
    assert replays() == before + 10


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_a_list_of_results_is_like_atens(kernels, run):
    tensors = [tensor.requires_grad_() for tensor in ones(4, 9, 16)]
    norms = run(lambda: torch._foreach_norm(tensors))
    assert [(n.item(), n.shape, n._base, n.data_ptr() % 16) for n in norms] == [
        (root, (), None, 0) for root in (2, 3, 4)
    ]
    assert torch.autograd.grad(norms[2], tensors[2])[0].tolist() == [0.25] * 16
    norms[0].detach().zero_()
    assert [(norm.item(), norm._version) for norm in norms] == [(0, 1), (3, 0), (4, 0)]


@pytest.mark.parametrize("run", [in_python, in_gate])
def test_copy_on_write_siblings_are_left_alone(kernels, run):
    siblings = ones(3, 4, 5)

    def scale():
        torch._foreach_mul_(clones := [t._lazy_clone() for t in siblings], torch.tensor(2.0))
        return clones

    assert torch.cat(run(scale)).tolist() == [2] * 12
    assert torch.cat(siblings).tolist() == [1] * 12


@pytest.mark.parametrize(
    "odd",
    [
        lambda: torch.ones(6, 8)[:, ::2],
        lambda: torch.ones(4, 6).t(),
        lambda: torch.ones(5, 6),
        lambda: torch.ones(6, 4).double(),
        lambda: torch.frombuffer(bytearray(99), dtype=torch.float32, count=24, offset=2).view(6, 4),
    ],
)
@pytest.mark.parametrize("which", range(1, 4))
def test_a_list_with_one_odd_tensor_is_declined_and_never_replayed(kernels, odd, which):
    lists = adam_lists(*[(6, 4)] * 3)
    skip = torch.ones(())  # so that aten's kernel for the CPU touches none of them
    in_gate(lambda: torch._fused_adam_(*lists, **ADAM, found_inf=skip))
    lists[which][2], uploads = odd(), len(kernels.tables)
    for _ in range(2):
        torch._fused_adam_(*lists, **ADAM, found_inf=skip)
    assert len(kernels.tables) == uploads


def test_a_list_with_a_freed_tensor_is_never_replayed(kernels):
    lists = adam_lists(3, 4)
    in_gate(lambda: torch._fused_adam_(*lists, **ADAM, found_inf=torch.ones(())))
    lists[2][1].untyped_storage().resize_(0)
    torch._fused_adam_(*lists, **ADAM, found_inf=torch.ones(()))
    assert len(kernels.tables) == 2


@pytest.mark.parametrize("failing", ["UploadSpec", "ScaleSpec"])
def test_after_a_failed_launch_aten_makes_the_update_once(kernels, failing):
    tensors, two = ones(3, 4), torch.tensor(2.0)
    in_gate(lambda: torch._foreach_mul_(tensors, two))
    kernels.failing.add(failing)
    with pytest.warns(UserWarning, match="the launch failed"):
        torch._foreach_mul_(tensors, two)
    assert torch.cat(tensors).tolist() == [8] * 7


def test_explain_shortens_a_long_list(kernels):
    (record,) = native_core.explain(torch._foreach_norm, ones(*[2] * 300))
    assert record.arguments.endswith("float32[2], and 284 more]")
