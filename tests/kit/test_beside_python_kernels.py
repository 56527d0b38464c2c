"""Calls that torch cannot pass through a Python kernel in an op's slot, but the gate can."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import toy_ops
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import native_core
from native_core.gate.slot import Gate
from native_core.kit.replaying import accepted, in_gate
from native_core.torch_private import dispatcher
from native_core.torch_private.schema import schema_of

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")

SUMS = [[1, 2, 3, 4]] * 2


class Subclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        with no_dispatch():
            return op(*args, **(kwargs or {}))


def under_a_mode(x):
    with TorchDispatchMode(), no_dispatch():
        return x.cumsum(1)


def in_a_subclass(x):
    return torch.Tensor._make_subclass(Subclass, x).cumsum(1)


@contextmanager
def chaining_stranger(op="cumsum", key="CPU"):
    """Another library's Python override, which passes each call on. Yields the calls."""
    calls, previous = [], torch.library.get_kernel(f"aten::{op}", key)

    def kernel(keyset, *args, **kwargs):
        calls.append(args)
        return previous.call_boxed(keyset, *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, key, with_keyset=True)
        yield calls


@pytest.mark.parametrize("is_on", [True, False], ids=["accepted", "declined"])
@pytest.mark.parametrize("scan", [under_a_mode, in_a_subclass])
def test_an_override_that_chains_to_us_is_called_once(toy, scan, is_on):
    with chaining_stranger() as calls, nullcontext() if is_on else native_core.disabled():
        for _ in range(2):
            assert scan(torch.ones(2, 4)).tolist() == SUMS
    assert (len(calls), accepted()) == (2, 2 * is_on)


@pytest.mark.parametrize("scan", [under_a_mode, in_a_subclass])
def test_an_override_that_has_gone_is_not_called(toy, scan):
    with chaining_stranger() as calls:
        pass
    assert scan(torch.ones(2, 4)).tolist() == SUMS
    assert (len(calls), accepted()) == (0, 1)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_an_override_may_chain_to_a_cuda_plug_in_without_the_kit(gate, registry):
    """A CPU tensor is sent to the CUDA key, so this needs no GPU."""
    native_core.register_op_override("mydsl", "aten", "sin", "CUDA", torch.is_tensor, torch.neg)
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    sin = partial(torch.ops.aten.sin.default.redispatch, cuda)
    with chaining_stranger("sin", "CUDA") as calls, TorchDispatchMode(), no_dispatch():
        assert [sin(torch.ones(())).item() for _ in range(2)] == [-1, -1]
    assert len(calls) == 2


def test_every_installed_routers_op_has_the_signature_of_its_target():
    targets = list(native_core.active_registry().routes)
    if not targets:
        pytest.skip("needs an op package")
    for target in targets:
        library, name = dispatcher.install_apart(target, print)
        assert schema_of(name)[1:] == schema_of(target.qualified)[1:], target
        library.reset()


def test_an_interrupted_install_is_made_again(simulate, registry, monkeypatch):
    def interrupted(gate, router, install=Gate.install):
        install(gate, router)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Gate, "install", interrupted)
        simulate([toy_ops.op("cumsum")], lambda spec, values: getattr(toy_ops, spec.name)(*values))
    scan = partial(torch.cumsum, torch.ones(2, 4), 1)
    assert scan().tolist() == SUMS and accepted() == 0
    native_core.activate()
    assert in_gate(scan).tolist() == SUMS


NAMED_CALLS = {
    "functional": lambda x: x.cumsum("column"),
    "in place": lambda x: x.neg_(),
    "with an out= that gets names": lambda x: torch.neg(x, out=torch.empty(0)),
    "in a list": lambda x: torch.cat([x[0].rename(None), x[1]]),
    "boxed": lambda x: x[0].cummax(0).values,
}


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="needs named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize("name", list(NAMED_CALLS))
def test_named_tensors_get_atens_result(toy, registry, name):
    def outcome():
        result = NAMED_CALLS[name](torch.arange(8.0).view(2, 4).refine_names("row", "column"))
        return result.names, result.rename(None).tolist()

    outcomes = [outcome(), outcome()]
    native_core.explain(lambda: outcomes.append(outcome()))
    registry.uninstall()
    assert outcomes == [outcome()] * 3
