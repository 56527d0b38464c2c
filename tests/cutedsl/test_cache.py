"""The kernel cache and its faults. Kernels compile, link and load here without a GPU."""

import errno
import importlib
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import native_core
from native_core.plugin import KernelUnavailable, settings
from native_cutedsl import store
from native_cutedsl.cache import KernelCache, precompile_calls

pytestmark = pytest.mark.compiles

SPEC = """
from dataclasses import dataclass

@dataclass(frozen=True)
class Fill:
    value: int

    def build(self):
        print("compiling")
        from {package}.kernel import Kernel
        return Kernel(self.value)
"""
KERNEL = """
from cutlass import Int64, cute
from native_cutedsl.launch import CUstream
from native_cutedsl.primitives.memory import store_global

class Kernel:
    def __init__(self, value):
        self.value = value

    @cute.jit
    def __call__(self, address: Int64, stream: CUstream):
        self.fill(address).launch(grid=[1, 1, 1], block=[1, 1, 1], stream=stream)

    @cute.kernel
    def fill(self, address: Int64):
        store_global(address, [self.value])
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A third party's kernel package, and an empty cache."""
    name = f"kernels_{os.urandom(4).hex()}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text(SPEC.format(package=name))
    (tmp_path / name / "kernel.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("NATIVE_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(settings, "cache_dir", tmp_path / "cache")
    return importlib.import_module(name)


@pytest.fixture
def fetch(package, capsys):
    """Get a kernel as a new process would. Gives whether it was compiled, and the warnings."""

    def get(value=1, arch="sm_90"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            KernelCache().get(package.Fill(value), arch)
        ours = [str(w.message) for w in caught if w.category.__name__ == "NativeOpsWarning"]
        return "compiling" in capsys.readouterr().out, ours

    return get


def start(package, before="", after=""):
    code = (
        f"import os, sys, {package.__name__} as p; from native_cutedsl import cache, store\n"
        f"{before}\ncache.KernelCache().get(p.Fill(1), 'sm_90')\n{after}"
    )
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


def entry(package):
    return store.entry_path(package.Fill(1), "sm_90")


def test_each_specialisation_and_arch_compiles_once(fetch):
    calls = [(1, "sm_90"), (2, "sm_90"), (1, "sm_80")]
    assert [fetch(*call) for call in calls * 2] == [(True, [])] * 3 + [(False, [])] * 3
    assert "Fill(value=2)" in native_core.stats()["compile_seconds"]


def test_counts(package):
    cache = KernelCache()
    assert cache.get(package.Fill(1), "sm_90") is cache.get(package.Fill(1), "sm_90")
    assert cache.info() == (1, 1, 1)
    cache.clear()
    assert cache.info() == (0, 0, 0)


def test_a_cached_kernel_loads_without_the_slow_imports(package, fetch):
    fetch()
    imported = "print({'cutlass', 'filelock'} & set(sys.modules))"
    assert start(package, after=imported).communicate()[0] == "set()\n"


def test_editing_the_source_makes_an_entry_stale(package):
    before = entry(package)
    Path(package.__file__).with_name("kernel.py").write_text(KERNEL + "# edited")
    store._source_digest.cache_clear()
    assert entry(package) != before


def test_an_entry_for_another_cuda_is_not_used(package, monkeypatch):
    before, other = entry(package), store._cuda_major() - 1
    monkeypatch.setattr(store, "_cuda_major", lambda: other)
    assert entry(package) != before


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[:5000] + bytes([b[5000] ^ 1]) + b[5001:],
    ],
    ids=["empty", "truncated", "corrupt"],
)
def test_a_damaged_entry_is_rebuilt(package, fetch, damage):
    fetch()
    content = entry(package).read_bytes()
    entry(package).unlink()  # this process has the file mapped
    entry(package).write_bytes(damage(content))
    compiled, (warning,) = fetch()
    assert compiled and "compiled again" in warning
    assert fetch() == (False, [])


def raising(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(
    "fault, why",
    [
        (lambda patch: settings.cache_dir.write_text(""), "Not a directory"),
        (lambda patch: patch.setattr(Path, "mkdir", raising(errno.EROFS)), "Read-only"),
        (lambda patch: patch.setattr(Path, "write_bytes", raising(errno.ENOSPC)), "No space"),
        (lambda patch: patch.setenv("PATH", ""), "`ld`"),
    ],
    ids=["a file", "read-only", "full", "no linker"],
)
def test_an_unwritable_cache_only_costs_the_compile(fetch, monkeypatch, fault, why):
    fault(monkeypatch)
    compiled, (warning,) = fetch()
    assert compiled and why in warning
    assert fetch(2) == (True, [])


def test_the_cache_is_private(package, fetch):
    fetch()
    assert entry(package).parent.stat().st_mode & 0o077 == 0
    entry(package).parent.chmod(0o777)
    compiled, (warning,) = fetch()
    assert compiled and "other users" in warning


def test_a_process_killed_while_writing_leaves_no_entry(package, fetch):
    killed = start(package, before="store.Path.replace = lambda *_: os.kill(os.getpid(), 9)")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL and not entry(package).exists()
    assert fetch() == (True, [])


def test_eight_racing_processes_compile_once(package):
    racers = [start(package) for _ in range(8)]
    assert sorted(racer.communicate()[0] for racer in racers) == [""] * 7 + ["compiling\n"]
    assert [racer.returncode for racer in racers] == [0] * 8


@pytest.mark.parametrize(
    "source", ["raise ImportError('broken')", KERNEL.replace("self.value]", "x]")]
)
def test_a_failed_compile_is_not_retried(package, capsys, source):
    Path(package.__file__).with_name("kernel.py").write_text(source)
    cache = KernelCache()
    for _ in range(2):
        with pytest.raises(KernelUnavailable, match="could not compile"):
            cache.get(package.Fill(1), "sm_90")
    assert capsys.readouterr().out.count("compiling") == 1


def test_compile_modes(fetch, monkeypatch):
    monkeypatch.setattr(settings, "compile", "warn")
    compiled, (warning,) = fetch(7)
    assert compiled and "Fill(value=7)" in warning
    monkeypatch.setattr(settings, "compile", "never")
    assert fetch(7) == (False, [])
    with pytest.raises(KernelUnavailable, match="NATIVE_OPS_COMPILE=never"):
        fetch(8)


def test_calls_can_be_precompiled(fetch):
    with precompile_calls(), pytest.raises(KernelUnavailable):
        fetch(3)
    assert fetch(3) == (False, [])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*cannot be saved")
@pytest.mark.parametrize("saved", [True, False])
def test_a_kernel_runs_whether_or_not_it_was_saved(package, saved):
    import torch

    from native_cutedsl.device import describe

    if not saved:
        settings.cache_dir.write_text("")
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    KernelCache().get(package.Fill(5), describe(0).arch)(0, out.data_ptr())
    assert out.item() == 5
