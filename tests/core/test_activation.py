"""Start-up, in fresh interpreters, and the environment variables."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import native_core
from native_core import activation
from native_core.base import warn
from native_core.base.settings import Settings
from native_core.base.target import Target
from native_core.plugin import NativeOpsWarning
from native_core.routing import startup
from native_core.torch_private import dispatcher

PLUGIN = """
    from native_core.plugin import Backend, register_op_override

    class Mine(Backend):
        name = "mine"

    BACKEND = Mine()

    def register():
        register_op_override("mine", "aten", "neg", "CPU", lambda x: True, lambda x: x * 0)
        register_op_override("mine", "aten", "sign", "CPU", lambda x: True, lambda x: x * 0)
"""


@pytest.fixture
def python(python):
    python.plugin("mine", PLUGIN, backends="BACKEND", ops="register")
    return python


def test_importing_torch_is_enough_and_harmless(python):
    python.plugin("raises", "def register(): 1 / 0", ops="register")
    python.plugin("absent", "import no_such_module", backends="BACKEND")
    done = python.code("""
        import json, os, sys, threading, torch
        heavy = {"cutlass", "tvm_ffi", "flydsl", "triton", "rich", "sympy", "torch._dynamo"}
        print(json.dumps([sorted(heavy & set(sys.modules)), torch.cuda.is_initialized()]))
        assert threading.active_count() == 1
        assert -torch.ones(()) == 0
        if (child := os.fork()) == 0:
            os._exit(int(-torch.ones(())))
        assert os.waitpid(child, 0)[1] == 0
    """)
    assert json.loads(done.stdout) == [[], False]
    assert done.stderr.count("NativeOpsWarning") == 2
    assert "could not load raises" in done.stderr and "no_such_module" in done.stderr


def test_we_may_be_imported_first_and_never_make_the_import_raise(python):
    source = """
        import sys, warnings, mine, native_core
        from native_core.tools import cli
        from native_core import cutedsl, plugin
        assert "torch" not in sys.modules
        warnings.simplefilter("error", plugin.NativeOpsWarning)
        with cutedsl.disabled():
            import torch
            assert -torch.ones(()) == 0 and torch.ones(()).sign() == 1
    """
    python.code(source, NATIVE_OPS_DISABLE="sign,typo", NATIVE_OPS_FORCE="perhaps")


def test_late_activation_is_idempotent(python):
    source = """
        import torch
        assert -torch.ones(()) == -1
        import native_core
        native_core.activate()
        native_core.activate()
        assert len(native_core.explain(torch.neg, torch.ones(()))) == 1
        assert -torch.ones(()) == 0
    """
    python.code(source, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_a_plugin_that_imports_torch_first_is_loaded_once_it_is_complete(python):
    source = """
        import torch
        from native_core import register_op_override

        def register():
            register_op_override("eager", "aten", "abs", "CPU", lambda x: True, torch.zeros_like)
    """
    python.plugin("eager", source, ops="register")
    done = python.code("""
        import eager, torch, native_core
        native_core.activate()
        assert torch.ones(()).abs() == 0
    """)
    assert "import torch before eager" in done.stderr


@pytest.fixture
def start(python, monkeypatch):
    """Activates again in this process, with these variables and only the plug-in above."""
    monkeypatch.syspath_prepend(python.site)
    monkeypatch.setattr(startup, "_registry", None)
    monkeypatch.setattr(warn, "_issued", {})
    installed = startup._our_entry_points
    monkeypatch.setattr(startup, "_our_entry_points", lambda: installed().select(name="mine"))

    def start(**variables):
        for module in startup, activation:
            monkeypatch.setattr(module, "settings", Settings(variables))
        activation.autoload()

    yield start
    startup._registry.uninstall()


def accelerated():
    return {op.__name__ for op in (torch.neg, torch.sign) if op(torch.ones(())) == 0}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "left"),
    [("", {"neg", "sign"}), ("neg", {"sign"}), ("mine", set()), ("flydsl, sign ,", {"neg"})],
)
def test_disable_takes_backends_and_ops(start, value, left):
    start(NATIVE_OPS_DISABLE=value)
    assert accelerated() == left


def test_disable_all_leaves_the_dispatcher_untouched(start):
    start(NATIVE_OPS_DISABLE="all")
    assert dispatcher.count_overrides(Target("aten", "neg", "CPU")) == 0
    assert not native_core.cutedsl.enabled
    native_core.mine.enable()
    assert accelerated() == {"neg", "sign"}


@pytest.mark.parametrize("name", ["DISABLE", "FORCE", "CHECK", "COMPILE", "SKIP_VERSION_CHECK"])
def test_an_unknown_value_gets_a_warning_that_names_it(start, name):
    with pytest.warns(NativeOpsWarning, match=f"NATIVE_OPS_{name}.*'nonsense'"):
        start(**{f"NATIVE_OPS_{name}": "nonsense"})
    assert accelerated() == {"neg", "sign"}


def test_settings():
    plain = Settings({"NATIVE_OPS_FORCE": ""})
    assert (plain.force, plain.check, plain.skip_version_check) == (False, False, False)
    assert (plain.compile, plain.cache_dir.name, plain.complaints) == ("allow", "native-ops", [])
    values = {"FORCE": "1", "CHECK": "True", "COMPILE": "never", "CACHE_DIR": "~/kernels"}
    chosen = Settings({f"NATIVE_OPS_{name}": value for name, value in values.items()})
    assert (chosen.force, chosen.check, chosen.compile) == (True, True, "never")
    assert chosen.cache_dir == Path.home() / "kernels"


def test_cuda_routers_are_installed_when_cuda_starts(python):
    python.plugin(
        "late",
        """
        from native_core import register_op_override
        def register():
            register_op_override("late", "aten", "mode", "CUDA", bool, print)
        """,
        ops="register",
    )
    python.code(
        """
        import torch
        from native_core.torch_private.dispatcher import count_overrides
        from native_core.base.target import Target

        slot = Target("aten", "mode", "CUDA")
        assert count_overrides(slot) == 0
        import start_cuda
        assert count_overrides(slot) == 1
        """,
        NATIVE_OPS_GATE="0",
    )


def test_on_a_torch_that_lacks_a_private_name_we_stay_off_and_say_why(python):
    source = """
        import torch
        del torch._C._data_address
        import native_core
        from native_core.tools.cli import main
        main(["doctor"])
        native_core.register_op_override("late", "aten", "neg", "CPU", bool, torch.zeros_like)
        with native_core.disabled():
            assert native_core.explain(torch.neg, torch.ones(())) == []
        assert -torch.ones(()) == -1
    """
    done = python.code(source, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert done.stderr.count("this torch has no torch._C._data_address") == 1
    assert "every op: off, because this torch has no torch._C._data_address" in done.stdout


def add_distribution(folder, name, **groups):
    """Metadata alone, with every entry point named `mine`."""
    info = folder / f"{name}-2.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.0\n")
    sections = (f"[native_ops.{group}]\nmine = {value}\n" for group, value in groups.items())
    (info / "entry_points.txt").write_text("".join(sections))


@pytest.fixture
def elsewhere(python, tmp_path, monkeypatch):
    """A folder that comes last on the path, with a second plug-in module."""
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "theirs.py").write_text(textwrap.dedent(PLUGIN).replace('"sign"', '"abs"'))
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    return folder


def overrides_by_op():
    return {t.op: len(route.overrides) for t, route in startup._registry.routes.items()}


def test_two_plugins_may_share_an_entry_point_name(start, elsewhere):
    add_distribution(elsewhere, "theirs", ops="theirs:register")
    start()
    assert overrides_by_op() == {"neg": 2, "sign": 1, "abs": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name, module", [("mine", "mine"), ("Mine", "theirs"), ("renamed", "mine")]
)
def test_a_plugin_that_is_found_twice_loads_once(start, elsewhere, name, module):
    add_distribution(elsewhere, name, ops=f"{module}:register", backends=f"{module}:BACKEND")
    start()
    assert overrides_by_op() == {"neg": 1, "sign": 1} and not startup._registry.broken_plugins


def test_a_second_backend_of_one_name_is_refused_aloud(start, elsewhere):
    add_distribution(elsewhere, "theirs", backends="theirs:BACKEND")
    with pytest.warns(NativeOpsWarning, match="theirs:BACKEND.*already a backend named mine"):
        start()
    assert type(startup._registry.backends["mine"]).__module__ == "mine"
