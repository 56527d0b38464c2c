"""Off Linux, programs run on stock PyTorch, and every control and command still answers."""

import pytest

pytestmark = pytest.mark.any_torch

# Torch and rich choose their own platform code as they are imported, so they come first.
STAND_IN = """
import os, sys, filelock, rich.console, rich.progress, torch
sys.platform = "win32"
for name in "uname geteuid getuid nice fork register_at_fork sched_getaffinity killpg".split():
    delattr(os, name)
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource"]))
"""

PROGRAM = """
import native_core
from native_core.tools.cli import main

native_core.activate()
native_core.register_op_override("mine", "aten", "neg", "CPU", bool, torch.zeros_like)
with native_core.disabled(), native_core.cutedsl.disabled():
    pass
assert native_core.explain(torch.neg, torch.ones(())) == [] and -torch.ones(()) == -1
assert native_core.available_dsls == []
assert torch.ops._native_ops.aten__neg__default(torch.ones(())) == -1  # as a saved program does
assert main(["doctor"]) == 0
assert main(["warm"]) == 1
"""


@pytest.fixture
def on_windows(python, tmp_path):
    options = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "NATIVE_OPS_CACHE_DIR": str(tmp_path / "c")}
    return lambda source, **variables: python.code(STAND_IN + source, **options, **variables)


def test_we_stay_off_and_say_why(on_windows, tmp_path):
    done = on_windows(PROGRAM)
    why = "off, because native-ops needs Linux, and this is win32"
    assert done.stderr.count("NativeOpsWarning") == 1 and why in done.stderr
    assert f"every op: {why}\n    fix: use Linux" in done.stdout
    assert "C++ gate: it needs Linux" in done.stdout and "Error" not in done.stdout
    assert not (tmp_path / "c").exists()


def test_disabling_everything_ends_the_warning(on_windows):
    done = on_windows("import native_core; native_core.activate()", NATIVE_OPS_DISABLE="all")
    assert "native-ops" not in done.stderr
