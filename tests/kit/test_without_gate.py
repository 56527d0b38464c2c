"""What a process takes if it starts without the gate, and what a gate that comes later changes."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import toy_ops
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import native_core
from native_core.base.target import Target
from native_core.gate import build, files
from native_core.gate.slot import Gate
from native_core.kit import table
from native_core.kit.replaying import accepted, in_gate
from native_core.plugin import settings
from native_core.tools import cli, doctor
from native_core.tools.bench import command as bench
from native_core.tools.bench.baseline import bypassed
from native_core.tools.console import plain_console
from native_core.torch_private.dispatcher import count_overrides

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")

# As top-k, a reduction and a pointwise op are.
OPS = [
    toy_ops.op("neg"),
    toy_ops.op("cumsum", needs_gate=True, invariant=True),
    toy_ops.op("cat", screens_below=1),
]
X = torch.ones(2, 4)
CALLS = {
    "neg": partial(torch.neg, X),
    "cumsum": partial(torch.cumsum, X, 1),
    "cat": partial(torch.cat, [torch.ones(4), torch.ones(4)]),
}
EXPECTED = {"neg": [[-1] * 4] * 2, "cumsum": [[1, 2, 3, 4]] * 2, "cat": [1] * 8}


@pytest.fixture
def cold(built, reload, tmp_path, registry, toy_backend, monkeypatch):
    """The ops, in a process with an empty cache. `build.build` copies the session's gate there."""
    reload(tmp_path)
    registry.backends["toy"] = toy_backend
    table.register(OPS, "CPU")
    folders = built / files.FOLDER, tmp_path / files.FOLDER
    monkeypatch.setattr(build, "build", partial(shutil.copytree, *folders, dirs_exist_ok=True))
    return registry


def ours():
    def is_ours(name):
        before = accepted()
        assert CALLS[name]().tolist() == EXPECTED[name]
        return accepted() > before

    return set(filter(is_ours, CALLS))


def in_dispatcher():
    return {name for name in CALLS if count_overrides(Target("aten", name, "CPU"))}


def adopt(registry):
    build.build([])
    assert registry.adopt_gate()


def test_with_the_gate_every_op_is_taken(gate, registry, toy_backend):
    registry.backends["toy"] = toy_backend
    table.register(OPS, "CPU")
    assert ours() >= {"neg", "cumsum"} and in_dispatcher() == set(CALLS)


def test_only_ops_that_gain_without_it_enter_the_dispatcher(cold):
    with native_core.disabled(), native_core.operations_disabled("cumsum"):
        pass
    assert native_core.explain(CALLS["cumsum"]) == []
    assert ours() == in_dispatcher() == {"neg"}
    text = "\n".join(doctor.examine())
    assert "cumsum (CPU): off, because this process started without the C++ gate" in text
    assert "neg (CPU): on" in text and "native-core-gate" in text


@pytest.mark.parametrize("why", ["invariant", "force", "check"])
@pytest.mark.parametrize("is_adopted", [False, True])
def test_an_op_is_ours_for_as_long_as_it_is_asked_for(cold, why, is_adopted):
    if is_adopted:
        adopt(cold)
    switch = (
        native_core.set_batch_invariant if why == "invariant" else partial(setattr, settings, why)
    )
    for _ in range(2):
        try:
            switch(True)
            assert "cumsum" in ours()
        finally:
            switch(False)
        assert "cumsum" not in ours()
    assert native_core.explain(CALLS["cumsum"])[0].reason.endswith("without the C++ gate")
    assert bool(cold.routes["aten", "cumsum", "CPU"].gate) == is_adopted


@pytest.mark.parametrize("at_start", [False, True])
def test_deterministic_mode_counts_as_it_is_when_cuda_starts(cold, at_start):
    try:
        torch.use_deterministic_algorithms(at_start)
        cold.cuda_started()
        torch.use_deterministic_algorithms(not at_start)
        native_core.activate()
        assert ("cumsum" in ours()) == at_start
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_users_own_override_does_not_bring_ours_in(cold):
    native_core.register_op_override("own", "aten", "cumsum", "CPU", lambda x, d: d == 0, torch.mul)
    assert X.cumsum(0).sum() == 0 and ours() == {"neg"}


def test_an_export_keeps_the_op_for_a_process_that_has_the_gate(cold):
    scan = type("Scan", (torch.nn.Module,), {"forward": lambda self, x: x.cumsum(1)})()
    program = torch.export.export(scan, (X,))
    program = program.run_decompositions(native_core.native_decomp_table(overrides_only=True))
    assert "_native_ops.aten__cumsum" in program.graph_module.code
    assert program.module()(X).tolist() == EXPECTED["cumsum"] and not accepted()


def test_a_late_gate_serves_the_same_ops_and_adds_those_with_atens_bits(cold):
    held = torch.library.get_kernel("aten::neg", "CPU")
    adopt(cold)
    assert in_dispatcher() == {"neg", "cat"} and "cumsum" not in ours()
    assert in_gate(CALLS["neg"]).tolist() == EXPECTED["neg"]
    assert "another library" not in "".join(doctor.examine())

    declined = cold.ledger.declined["neg"]
    assert [torch.ones(1).neg().item() for _ in range(3)] == [-1] * 3
    assert (sum(declined.values()), declined.by_gate()) == (1, 2)  # so not through the old router
    with bypassed():
        assert not ours()
    cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)
    assert held.call_boxed(cpu, X).tolist() == EXPECTED["neg"]
    cold.uninstall()
    assert not in_dispatcher()


def test_a_late_gate_mends_what_a_python_router_cannot_pass_on(cold):
    adopt(cold)
    previous = torch.library.get_kernel("aten::neg", "CPU")
    with torch.library._scoped_library("aten", "IMPL") as stranger:
        stranger.impl("neg", lambda *args: previous.call_boxed(*args), "CPU", with_keyset=True)
        with TorchDispatchMode(), no_dispatch():
            assert X.neg().tolist() == EXPECTED["neg"]


def test_a_late_gate_never_lies_on_a_stranger(cold):
    with torch.library._scoped_library("aten", "IMPL") as stranger:
        for name in CALLS:
            stranger.impl(name, lambda *_: torch.tensor(42), "CPU")
        adopt(cold)
        with native_core.batch_invariant():
            assert [call().item() for call in CALLS.values()] == [42] * 3
    assert "neg" in ours()


def test_no_switch_puts_a_late_gate_in_a_slot_that_adoption_has_not_reached(cold):
    build.build([])
    assert not cold.adopt_gate(iter([True, False]).__next__)
    with native_core.disabled():
        pass
    assert [bool(route.gate) for route in cold.routes.values()] == [True, False, False]
    assert cold.adopt_gate() and in_dispatcher() == {"neg", "cat"}


def test_an_interrupted_adoption_leaves_the_router(cold, monkeypatch):
    def interrupted(gate, router, install=Gate.install):
        install(gate, router)
        raise KeyboardInterrupt

    monkeypatch.setattr(Gate, "install", interrupted)
    with pytest.raises(KeyboardInterrupt):
        adopt(cold)
    assert ours() == {"neg"} and count_overrides(Target("aten", "neg", "CPU")) == 1


@pytest.mark.parametrize("command", ["warm", "report"])
def test_a_watched_script_gets_every_op(cold, command, monkeypatch):
    seen = []
    monkeypatch.setattr(
        cli.UserProgram, "__call__", lambda _: seen.extend([ours(), in_dispatcher()])
    )
    assert cli.main([command, __file__]) == 0
    assert "cumsum" in seen[0] and ("cat" in seen[1]) == (command == "warm")


def test_bench_builds_the_gate_and_takes_every_op(cold, monkeypatch):
    machine = {"device": "none", "torch": "any", "bandwidth_tb_s": 1}
    monkeypatch.setattr(bench, "describe_machine", lambda: machine)
    monkeypatch.setattr(bench, "measure_all", lambda *_: [])
    monkeypatch.setattr(bench.summary, "show", lambda *_: None)
    bench.run(plain_console(), [], own=SimpleNamespace(call=""))
    assert in_dispatcher() == set(CALLS)
    assert in_gate(CALLS["cumsum"]).tolist() == EXPECTED["cumsum"]
