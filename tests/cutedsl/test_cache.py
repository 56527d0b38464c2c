"""The kernel cache and its faults. Kernels compile, link and load here without a GPU."""

import errno
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import native_core
from native_core.kit import dtypes
from native_core.plugin import KernelUnavailable, settings
from native_core.runtime import sources
from native_cutedsl import shim, store
from native_cutedsl.cache import KernelCache, precompile, precompile_calls

pytestmark = pytest.mark.compiles

FAMILIES = "topk", "reductions", "norm", "sort", "scan", "pointwise"


def start(package, before="", after=""):
    code = (
        f"import os, sys, {package.__name__} as p; from native_cutedsl import cache\n{before}\n"
        f"cache.KernelCache().find(p.Fill(1), 'sm_90')\n{after}"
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
    assert cache.find(package.Fill(1), "sm_90") is cache.find(package.Fill(1), "sm_90")
    assert cache.info() == (1, 1, 1)
    cache.clear()
    assert cache.info() == (0, 0, 0)


def test_a_cached_kernel_loads_without_the_slow_imports(package, fetch):
    fetch()
    imported = "print({'cutlass', 'filelock'} & set(sys.modules))"
    assert start(package, after=imported).communicate()[0] == "set()\n"


def edit(file, text):
    """As between two processes."""
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    importlib.invalidate_caches()
    sources.digest.cache_clear()
    sources._read.cache_clear()


def test_editing_the_source_makes_an_entry_stale(package):
    before = entry(package)
    edit(package.kernel, package.kernel.read_text() + "# edited")
    assert entry(package) != before


@pytest.mark.parametrize(
    "statement",
    ["import os, sibling as s", "from sibling.inner import f", "def f():\n  import sibling.inner"],
)
def test_so_does_editing_what_it_imports(package, statement):
    edit(package.kernel, statement)
    edit(
        package.kernel.parents[1] / "sibling" / "__init__.py",
        "raise ImportError('the key imports nothing')",
    )
    entries = []
    for file, text in [
        ("sibling/inner.py", "import cousin"),
        ("sibling/inner.py", "import cousin  # edited"),
        ("cousin.py", "WIDTH = 1"),
        ("cousin.py", "WIDTH = 2"),
        ("stranger.py", "WIDTH = 3"),
    ]:
        edit(package.kernel.parents[1] / file, text)
        entries.append(entry(package))
    assert len(set(entries)) == 4 and entries[-1] == entries[-2]


def test_the_key_covers_the_tables_that_primitives_take_from_core(package, monkeypatch):
    before, read = entry(package), sources._content
    with monkeypatch.context() as patch:
        patch.setattr(
            sources, "_content", lambda file: read(file) * (1 + (file == dtypes.__file__))
        )
        edit(package.kernel, package.kernel.read_text())
        after = entry(package)
    edit(package.kernel, package.kernel.read_text())
    assert after != before == entry(package)


def test_kernels_use_nothing_that_the_key_leaves_out():
    """Else an edit there would leave prebuilt and cached kernels stale, and still in use."""
    packages = Path(__file__).parents[2] / "packages"
    allowed = {f"native_core/{name}" for name in sources.KERNEL_TABLES}
    assert all((packages / "native-core" / "src" / name).is_file() for name in allowed)
    assert all((packages / "native-cutedsl" / "src" / name).is_file() for name in store.HOST_SIDE)
    files = [
        *packages.glob("native-cutedsl/src/**/*.py"),
        *packages.glob("native-ops-*/src/**/*.py"),
    ]
    on_device = {"kernels", "primitives", "traits", "sorting", "spec.py", "ptx.py"}
    for file in (file for file in files if on_device & set(file.parts) and file.stem != "plan"):
        for module in re.findall(r"(?m)^ *from (native_c\w+\.[\w.]+) import", file.read_text()):
            name = module.replace(".", "/") + ".py"
            is_covered = name in allowed if "core" in module else name not in store.HOST_SIDE
            assert is_covered or module == "native_cutedsl.guard", (file, module)


@pytest.mark.parametrize("name", [f"native_ops_{family}" for family in FAMILIES])
def test_the_key_leaves_out_the_other_vendors_compiler(monkeypatch, name):
    """Nor has it any other library, whose version would decide which prebuilt kernels match."""
    read, packages = sources._read, []
    monkeypatch.setattr(sources, "_read", lambda *key: packages.append(key[0]) or read(*key))
    pytest.importorskip(name)
    sources.digest.__wrapped__(name, "native_cutedsl", without=store.HOST_SIDE)
    assert sorted(packages) == ["native_core", "native_cutedsl", name]


def test_a_large_library_counts_by_its_version(package):
    site = package.kernel.parents[1]
    for number in range(sources._MOST_FILES + 1):
        edit(site / "library" / f"part{number}.py", "")
    (site / "library-1.0.dist-info").mkdir()
    edit(package.kernel, "import library")
    before = entry(package)
    (site / "library-1.0.dist-info").rename(site / "library-1.1.dist-info")
    edit(package.kernel, "import library")
    assert entry(package) != before


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="reads x86-64 code")
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_host_code_runs_on_any_cpu(package):
    KernelCache().find(package.Fill(1), "sm_90")
    code = subprocess.check_output(["objdump", "-d", entry(package)], text=True)
    mnemonics = set(re.findall(r"(?m)^.*\t.*\t(\w+)", code))
    # Each of AVX's starts with a v, and the others are BMI's.
    later = {name for name in mnemonics if re.match(r"v|s[ah][lr]x|andn$|mulx|bzhi|rorx", name)}
    assert "call" in mnemonics and not later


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


def read_only(patch):
    def fail(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    patch.setattr(Path, "mkdir", fail)


def linker(patch, script):
    shim.find()  # now, since the C compiler would run this linker too
    (ld := settings.cache_dir.with_name("ld")).write_text(f"#!/bin/sh\n{script}")
    ld.chmod(0o700)
    patch.setenv("PATH", str(ld.parent), prepend=os.pathsep)


@pytest.mark.parametrize(
    "fault, why",
    [
        (lambda patch: settings.cache_dir.write_text(""), "Not a directory"),
        (read_only, "Read-only"),
        (lambda patch: linker(patch, "echo No space left >&2; exit 1"), "the linker failed"),
        (lambda patch: patch.setenv("PATH", ""), "no linker"),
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


def test_a_compiler_killed_while_writing_leaves_no_entry(package, fetch, monkeypatch):
    with monkeypatch.context() as patch:
        linker(patch, 'echo half > "$5"; kill -9 $PPID')
        with pytest.raises(KernelUnavailable, match="the compiler's process died"):
            fetch()
    assert not entry(package).exists()
    assert fetch() == (True, [])


def test_eight_racing_processes_compile_once(package):
    """They are forked, so that torch is imported once and they start together."""
    racers = start(package, before="os.fork(), os.fork(), os.fork()", after="os.write(1, b'.')")
    assert racers.communicate()[0] == "." * 8
    assert len(package.builds()) == 1


@pytest.mark.parametrize("fault", ["raise ImportError('broken')", "del store_global"])
def test_a_failed_compile_is_not_retried(package, fault):
    package.kernel.write_text(package.kernel.read_text() + fault)
    cache = KernelCache()
    for _ in range(2):
        with pytest.raises(KernelUnavailable, match="could not compile"):
            cache.find(package.Fill(1), "sm_90")
    assert len(package.builds()) == 1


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


def test_precompiling_goes_on_past_a_kernel_that_fails(package, fetch):
    with pytest.raises(RuntimeError, match=r"Fill\(value=None\) did not compile for sm_90"):
        precompile([package.Fill(None), package.Fill(4)], "sm_90", jobs=1)
    assert fetch(4) == (False, [])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*cannot be saved")
@pytest.mark.parametrize("saved", [True, False])
def test_a_kernel_runs_whether_or_not_it_was_saved(package, saved):
    import torch

    from native_cutedsl.device import describe

    if not saved:
        settings.cache_dir.write_text("")
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    KernelCache().find(package.Fill(5), describe(0).arch).launch(0, out.data_ptr())
    assert out.item() == 5
