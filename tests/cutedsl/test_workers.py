"""Compiling leaves the user's process alone, and works wherever in a program a call comes from."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch

import native_core
from native_core.kit import table
from native_core.kit.plan import Allocate, Launch, Output, Plan
from native_core.plugin import KernelUnavailable, settings
from native_cutedsl import cache
from native_cutedsl.backend import CuteDSL
from native_cutedsl.cache import KernelCache
from native_cutedsl.device import H100

pytestmark = pytest.mark.compiles

PRELUDE = """
import ctypes, os, sys, threading, time, warnings
import torch, {package} as p
from native_cutedsl.cache import KernelCache, precompile

def get(spec):
    KernelCache().find(spec, "sm_90")

def state():
    action = ctypes.c_buffer(256)
    ctypes.CDLL(None).sigaction(11, None, action)
    return sys.argv.copy(), sys.excepthook, action[:8]

print("started", flush=True)
before = state()
"""


@pytest.fixture
def script(python, package, tmp_path):
    """Run an unguarded script, with options that CuTeDSL's own parser would take for its own."""
    python.hide_prebuilt()

    def run(source, *flags, **options):
        text = PRELUDE.format(package=package.__name__) + textwrap.dedent(source)
        (tmp_path / "train.py").write_text(text)
        options["NATIVE_OPS_CACHE_DIR"] = str(settings.cache_dir)
        return python.run(*flags, "train.py", "-d", "0", "-h", "myhost", **options)

    return run


def soon(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_a_worker_compiles_and_the_script_is_left_alone(script, package, tmp_path):
    for name in "numpy", "filelock":  # the working folder's, and the script's
        (tmp_path / f"{name}.later").write_text("raise SystemExit")
    done = script(
        """
        for name in "numpy", "filelock":
            os.rename(f"{name}.later", f"{name}.py")
        sys.path.insert(0, "")
        get(p.Fill(1)), get(p.Fill(2)), precompile([p.Fill(3)], "sm_90")
        assert state() == before and "cutlass" not in sys.modules
        try:
            os.wait()
        except ChildProcessError:
            print("no children")
        """,
        "-Werror::ResourceWarning",
    )
    assert done.stdout == "started\nno children\n"
    (line,) = done.stderr.splitlines()
    assert line.startswith("native-ops: compiling a kernel")
    assert [build[1:] for build in package.builds()] == [("", False)] * 3  # no GPU, and no torch
    assert all(has_ended(worker) for worker, _, _ in package.builds())


def test_what_must_compile_in_process_leaves_it_as_it_was(script, package):
    done = script(
        """
        class Own(p.Fill):
            pass

        def local():
            class Local(p.Fill):
                __module__ = p.__name__
            return Local(2)

        get(Own(1)), get(local()), precompile([Own(3)], "sm_90")
        from native_cutedsl.launch import compile_kernel, scalar_arguments
        kernel = p.Fill(4).build()
        compile_kernel(kernel, *scalar_arguments(kernel), arch="sm_90")
        os.environ["PATH"] = ""
        get(p.Fill(5))
        assert state() == before
        print(os.getpid())
        """
    )
    assert [build[0] for build in package.builds()] == [int(done.stdout.split()[1])] * 5
    assert len(list(settings.cache_dir.glob("cutedsl/*.so"))) == 3


def test_a_notebooks_spec_is_compiled_and_not_saved(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", type(os)("notebook"))
    KernelCache().find(type("Cell", (package.Fill,), {"__module__": "notebook"})(1), "sm_90")
    assert len(package.builds()) == 1 and not list(settings.cache_dir.glob("cutedsl/*.so"))


def test_a_child_forked_in_mid_compile_can_compile_too(script, package):
    package.hold.touch()
    script(
        """
        import signal
        memo = KernelCache()
        (waiting := threading.Thread(target=memo.find, args=[p.Fill(1), "sm_90"])).start()
        while not p.builds():
            time.sleep(0.01)
        if not (child := os.fork()):
            signal.alarm(60)
            memo.find(p.Fill(2), "sm_90")
            os._exit(0)
        p.hold.unlink()
        waiting.join()
        assert os.waitpid(child, 0)[1] == 0
        """
    )
    assert len(package.builds()) == 2


def test_a_thread_that_outlives_the_script_gets_its_kernels(python, package):
    done = python.code(
        f"""
        import atexit, threading, torch, {package.__name__} as p

        def get(spec):
            from native_cutedsl.cache import KernelCache
            KernelCache().find(spec, "sm_90")
            print("got", spec.value)

        def later():
            threading.main_thread().join()
            get(p.Fill(1))
            get(type("InProcess", (p.Fill,), dict(persistent=False))(2))

        atexit.register(get, p.Fill(3))
        threading.Thread(target=later).start()
        """,
        NATIVE_OPS_CACHE_DIR=str(settings.cache_dir),
    )
    assert done.stdout == "got 1\ngot 2\ngot 3\n", done.stderr


def test_a_finaliser_at_exit_gets_aten(python):
    pytest.importorskip("native_ops_topk")
    done = python.code(
        """
        import torch
        from native_core.kit import table
        from native_ops_topk.ops import OPS
        table.register(OPS, "CPU")

        class Last:
            x = torch.arange(4096.0)
            def __del__(self):
                print(self.x.topk(1).values.item())

        last = Last()
        """
    )
    assert (done.stdout, done.stderr) == ("4095.0\n", "")


def test_an_interrupted_wait_ends_the_worker(package, fetch):
    def interrupt():
        soon(package.builds)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    package.hold.touch()
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        fetch(1)
    soon(lambda: has_ended(package.builds()[0][0]))
    package.hold.unlink()
    assert fetch(2) == (True, [])


def test_a_signal_handlers_exception_ends_the_wait_and_fails_no_kernel(package):
    def handler(number, frame):
        raise TimeoutError("the program's own")  # an OSError, as when a worker dies

    def interrupt():
        soon(package.builds)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    kernels, earlier = KernelCache(), signal.signal(signal.SIGUSR1, handler)
    package.hold.touch()
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(TimeoutError, match="the program's own"):
            kernels.find(package.Fill(1), "sm_90")
    finally:
        signal.signal(signal.SIGUSR1, earlier)
        package.hold.unlink()
    assert kernels.find(package.Fill(1), "sm_90").address


def test_a_package_upgraded_under_a_running_program_is_compiled_there(package, fetch):
    """A worker would put the new code's kernel under the old code's name."""
    cache.store.entry_path(package.Fill(1), "sm_90")
    package.kernel.write_text(package.kernel.read_text() + "# upgraded")
    assert fetch() == (True, []) and package.builds()[0][0] == os.getpid()


@pytest.fixture
def routed(registry, gate, package, monkeypatch):
    """`neg` at the CPU key, with a kernel that is compiled and loaded but not launched."""
    plans, launches, backend, memo = [], [], CuteDSL(), KernelCache()

    def plan(at, x):
        plans.append(x)
        return Plan("fill", [Allocate(x.shape, x.dtype)], [Launch(package.Fill(1), [Output(0)])])

    package.plan = plan
    backend.describe, backend.kernels = lambda index: H100, lambda: memo
    monkeypatch.setattr(cache, "describe", backend.describe)
    monkeypatch.setattr(cache, "_on_device", lambda _: lambda *call: launches.append(call))
    registry.backends["cutedsl"] = backend
    table.register([table.Op("neg", {"cutedsl": f"{package.__name__}:plan"})], "CPU")
    return plans, launches


@pytest.mark.filterwarnings("error::native_core.plugin.NativeOpsWarning")
def test_in_the_background_aten_runs_until_the_kernel_is_ready(routed, package, monkeypatch):
    plans, launches = routed
    monkeypatch.setattr(settings, "cache_dir", package.kernel.parents[2] / "cache")
    monkeypatch.setattr(settings, "compile", "background")
    package.hold.touch()
    x = torch.ones(3)
    assert [x.neg().tolist() for _ in range(100)] == [[-1, -1, -1]] * 100
    assert len(plans) == 1  # the gate has declined the rest
    ((reason, count),) = native_core.stats()["declined"]["neg"].items()
    assert "in the background" in reason and count == 100
    package.hold.unlink()
    soon(lambda: x.neg() is not None and launches)
    assert len(package.builds()) == 1


def test_no_call_waits_for_an_optional_kernel(package, monkeypatch, tmp_path):
    monkeypatch.setattr(package.Fill, "is_optional", True, raising=False)
    package.hold.touch()
    memo = KernelCache()
    with pytest.raises(KernelUnavailable, match="in the background"):
        memo.find(package.Fill(1), "sm_90")
    package.hold.unlink()
    soon(package.builds)

    monkeypatch.setattr(package.Fill, "persistent", False, raising=False)
    with pytest.raises(KernelUnavailable, match="cannot be saved"):
        memo.find(package.Fill(2), "sm_90")
    assert os.getpid() not in [process for process, _, _ in package.builds()]


def test_a_failure_in_the_background_is_reported(package, monkeypatch):
    monkeypatch.setattr(settings, "compile", "background")
    memo, reasons = KernelCache(), []

    def has_failed():
        with pytest.raises(KernelUnavailable) as raised:
            memo.find(package.Fill(None), "sm_90")
        reasons.append(str(raised.value))
        return "could not compile a kernel: TypeError" in reasons[-1]

    soon(has_failed)
    assert "in the background" in reasons[0] and len(package.builds()) == 1


@pytest.mark.gpu
def test_a_cold_call_on_the_gpu_is_picked_up_from_the_background(script):
    pytest.importorskip("native_ops_topk")
    script(
        """
        import native_core
        x = torch.randperm(4096 * 64, device="cuda").view(4096, 64).float()
        expected, deadline = x.sort(descending=True).values[:, :4], time.time() + 120
        while not native_core.stats()["accepted"] and time.time() < deadline:
            assert torch.equal(x.topk(4).values, expected)
            time.sleep(0.05)
        stats = native_core.stats()
        assert stats["accepted"] and "background" in str(stats["declined"]), stats
        assert "cutlass" not in sys.modules
        """,
        NATIVE_OPS_COMPILE="background",
        NATIVE_OPS_GATE="0",
    )


# A driver that shows no GPU. A real one is slow to say so, and tells one process at a time.
DRIVER = r"""
#include <stdio.h>
#include <string.h>
int cuInit(unsigned flags) { fclose(fopen(ASKED, "w")); return 100; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, void* status) {
  *function = !strcmp(name, "cuInit") ? (void*)cuInit
      : !strcmp(name, "cuDriverGetVersion") ? (void*)cuDriverGetVersion : NULL;
  return 0;
}
"""


def test_a_worker_never_asks_the_driver_for_a_gpu(script, package, tmp_path):
    """CuTeDSL would ask again for each failure's message, until Python's stack is full."""
    build = ["cc", "-shared", "-fPIC", f'-DASKED="{tmp_path}/asked"', "-xc", "-"]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    script(f"os.environ['LD_LIBRARY_PATH'] = {str(tmp_path)!r}; get(p.Fill(1))")
    assert len(package.builds()) == 1 and not (tmp_path / "asked").exists()
