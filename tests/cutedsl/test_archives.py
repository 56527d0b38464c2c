"""Which prebuilt kernels are used, which are ignored, and what is said about them."""

import importlib
import shutil
import warnings
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from native_core.base import prebuilt, warn
from native_core.base.errors import KernelMissing, KernelPending
from native_core.plugin import Obstacle, settings
from native_core.runtime import compiling, sources
from native_cutedsl import archives, backend, compiler, shim, store
from native_cutedsl.cache import KernelCache, precompile
from native_cutedsl.inventory import inventory

pytestmark = pytest.mark.compiles

NO_COMPILER = Obstacle("CuTeDSL is not installed", "pip install it")


def as_in_a_new_process():
    importlib.invalidate_caches()
    for function in archives.installed, archives.examine, shim._find, sources.digest, sources._read:
        function.cache_clear()


@pytest.fixture(scope="module")
def compiled():
    """A kernel's library. Any will do for the `Fill` of every test's own package."""
    return []


@pytest.fixture
def archive(package, compiled, tmp_path, monkeypatch):
    """`Fill(1)` is prebuilt for sm_86. There is no compiler, and no cache."""
    spec, root = package.Fill(1), tmp_path / "installed" / prebuilt.PACKAGE
    if not compiled:
        precompile([spec], "sm_86")
        compiled.append(store.entry_path(spec, "sm_86").read_bytes())
    shutil.copytree(shim.find().parent, root / shim.FOLDER)
    path = root / archives.FOLDER / "sm_86" / f"{package.__name__}.zip"
    path.parent.mkdir(parents=True)
    with ZipFile(path, "w", ZIP_DEFLATED) as content:
        content.comment = store.source_digest(package.__name__).encode()
        content.writestr(store.kernel_name(spec, "sm_86"), compiled[0])
    shutil.rmtree(settings.cache_dir)
    monkeypatch.setattr(prebuilt, "_roots", lambda: [root])
    monkeypatch.setattr(compiler, "obstacle", lambda: NO_COMPILER)
    monkeypatch.setattr(warn, "_issued", {})
    monkeypatch.setenv("PATH", "")
    as_in_a_new_process()
    yield path
    as_in_a_new_process()


@pytest.mark.parametrize("arch", ["sm_86", "sm_89"])
def test_a_prebuilt_kernel_needs_no_compiler_and_writes_nothing(package, archive, arch):
    assert KernelCache().find(package.Fill(1), arch).address
    precompile([package.Fill(1)], arch)
    assert not settings.cache_dir.exists()
    assert f"prebuilt sm_86 kernels of {archive.stem.replace('_', '-')}: 1" in inventory([arch])


def test_one_that_is_left_out_declines_quietly_unless_nothing_can_step_in(package, archive):
    with pytest.raises(KernelPending, match=r"not in the prebuilt set.*pip install it"):
        KernelCache().find(package.Fill(2), "sm_86")
    with compiling.no_fallback(), pytest.raises(KernelMissing, match="pip install it") as raised:
        KernelCache().find(package.Fill(2), "sm_86")
    assert raised.type is KernelMissing
    with pytest.raises(RuntimeError, match=r"not prebuilt.*pip install it"):
        precompile([package.Fill(2)], "sm_86")


def edit_source(package, archive):
    package.kernel.write_text(package.kernel.read_text() + "# another release")


def truncate(package, archive):
    archive.write_bytes(archive.read_bytes()[:2000])


def remove_shim(package, archive):
    shutil.rmtree(archive.parents[2] / shim.FOLDER)


@pytest.mark.parametrize(
    "change, arch, why",
    [
        (edit_source, "sm_86", "they were built for other versions of the packages"),
        (truncate, "sm_86", "the archive is damaged"),
        (remove_shim, "sm_86", "the matching native-cutedsl-shim is not installed"),
        (None, "sm_80", "no GPU here runs them"),
        (None, "sm_90", "no GPU here runs them"),
    ],
)
def test_what_does_not_match_is_ignored_and_doctor_says_why(package, archive, change, arch, why):
    if change:
        change(package, archive)
        as_in_a_new_process()
    with pytest.raises(KernelMissing, match=f"not prebuilt for {arch}.*pip install it") as raised:
        KernelCache().find(package.Fill(1), arch)
    assert raised.type is KernelMissing  # of which the router warns
    first, *rest = inventory([arch])
    assert first.endswith(f": ignored, because {why}")
    assert any(f"for {arch}, so their ops stay on PyTorch's kernels" in line for line in rest)


def test_a_damaged_kernel_warns_and_is_not_loaded(package, archive):
    content = bytearray(archive.read_bytes())
    content[1000] ^= 1
    archive.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(KernelMissing):
        warnings.simplefilter("always")
        KernelCache().find(package.Fill(1), "sm_86")
    assert [str(archive) in str(warning.message) for warning in caught] == [True]


def test_the_backend_is_on_with_prebuilt_kernels_or_a_compiler(archive, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "12.8")
    assert backend._obstacle.__wrapped__() is None
    archive.unlink()
    as_in_a_new_process()
    why = "no prebuilt kernels are installed, and CuTeDSL is not installed"
    assert backend._obstacle.__wrapped__() == (why, NO_COMPILER.fix)
