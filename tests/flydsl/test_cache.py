"""Compiling, caching and launching, with a kernel that is as small as can be."""

import multiprocessing
import os
import warnings
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch

import native_core
from native_core.plugin import KernelUnavailable, NativeOpsWarning, settings
from native_flydsl.cache import new_memo

pytestmark = pytest.mark.emulated


@dataclass(frozen=True)
class Add:
    amount: int

    def build(self):
        import flydsl.compiler as flyc
        import flydsl.expr as fx

        from native_flydsl.control import when
        from native_flydsl.launch import Input, Output
        from native_flydsl.memory import Array

        # FlyDSL 0.3 does not see `self` in its own cache key.
        @flyc.kernel
        def kernel(x: fx.Int64, out: fx.Int64):
            i = fx.block_idx.x
            Array.at(out, fx.Int32)[i] = Array.at(x, fx.Int32)[i] + self.amount

        @flyc.jit
        def add(x: Input, out: Output, n: fx.Int32, stream: fx.Stream):
            with when(n > 0):
                kernel(fx.Int64(x), fx.Int64(out)).launch(grid=(n,), block=1, stream=stream)

        return add


def launcher_of(memo, spec, index):
    return partial(memo.find(spec, memo.place_of(index)).launch, index)


def run(launcher):
    out = torch.zeros(2, dtype=torch.int32)
    launcher(torch.tensor([9, 10, 20], dtype=torch.int32)[1:], out, 2)
    return out.tolist()


def entries():
    return sorted(settings.cache_dir.rglob("*.pkl"))


def test_each_specialisation_comes_back_from_disk(gpu, monkeypatch):
    cache = new_memo()
    assert [run(launcher_of(cache, Add(i), 0)) for i in (1, 2, 1)] == [[11, 21], [12, 22], [11, 21]]
    assert cache.info() == (1, 2, 2) and len(gpu.launches) == 3  # compiling launches nothing
    assert "Add(amount=2)" in str(native_core.stats())
    cache.clear()
    assert cache.info() == (0, 0, 0)
    monkeypatch.setattr(settings, "compile", "never")
    assert [run(launcher_of(cache, Add(i), 0)) for i in (2, 1)] == [[12, 22], [11, 21]]
    with pytest.raises(KernelUnavailable, match="NATIVE_OPS_COMPILE=never"):
        launcher_of(cache, Add(3), 0)


def test_compiling_can_warn(gpu, monkeypatch):
    monkeypatch.setattr(settings, "compile", "warn")
    with pytest.warns(NativeOpsWarning, match=r"compiling Add\(amount=1\) for gfx950"):
        launcher_of(new_memo(), Add(1), 0)


def test_each_device_has_its_entry_and_the_current_one_is_kept(gpu):
    cache = new_memo()
    gpu.current_stream = 0x7F00_1234_5678
    assert [run(launcher_of(cache, Add(1), index)) for index in (1, 0, 1)] == [[11, 21]] * 3
    assert [(one.device, one.stream) for one in gpu.launches] == [
        (index, gpu.current_stream) for index in (1, 0, 1)
    ]
    assert cache.info() == (1, 2, 2) and gpu.current_device == 0 and len(entries()) == 1


def test_our_architecture_is_compiled_whatever_flydsl_would_pick(gpu):
    del os.environ["FLYDSL_GPU_ARCH"]  # FlyDSL now guesses gfx942
    os.environ.update(ARCH="x86_64", COMPILE_ONLY="1")  # the emulator restores all three
    before = dict(os.environ)
    assert run(launcher_of(new_memo(), Add(1), 0)) == [11, 21]
    assert dict(os.environ) == before


def test_copy_on_write_input_stays_shared_and_output_does_not(gpu):
    source = torch.tensor([1, 2], dtype=torch.int32)
    x, out = source._lazy_clone(), source._lazy_clone()
    launcher_of(new_memo(), Add(1), 0)(x, out, 2)
    assert torch._C._is_cow_tensor(x)
    assert (source.tolist(), out.tolist()) == ([1, 2], [2, 3])


@pytest.mark.parametrize("keep", [0, 200])
def test_truncated_entry_is_rebuilt(gpu, keep):
    launcher_of(new_memo(), Add(1), 0)
    [entry] = entries()
    entry.write_bytes(entry.read_bytes()[:keep])
    assert run(launcher_of(new_memo(), Add(1), 0)) == [11, 21]
    assert entry.stat().st_size > 1000


def test_eight_ranks_share_one_cache(gpu):
    def rank():
        assert run(launcher_of(new_memo(), Add(1), 0)) == [11, 21]

    launcher_of(new_memo(), Add(2), 0)  # so that the ranks inherit a started compiler
    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(8)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 8 and len(entries()) == 2


def test_missing_linker_is_reported_and_not_retried(gpu, tmp_path):
    cache, toolkit = new_memo(), os.environ["ROCM_PATH"]
    for root in (str(tmp_path), toolkit):
        os.environ["ROCM_PATH"] = root
        with pytest.raises(KernelUnavailable, match="could not compile"):
            launcher_of(cache, Add(1), 1)
    assert cache.info() == (0, 1, 0) and gpu.current_device == 0
    cache.clear()
    assert run(launcher_of(cache, Add(1), 1)) == [11, 21]


def test_unwritable_cache_is_reported(gpu):
    settings.cache_dir.write_text("a file, where a folder is needed")
    with pytest.raises(KernelUnavailable, match="cache"):
        launcher_of(new_memo(), Add(1), 0)


@pytest.mark.parametrize("level", [".", ".."], ids=["the kernel's", "FlyDSL's"])
def test_a_folder_that_others_can_write_to_is_not_read(gpu, level):
    launcher_of(new_memo(), Add(1), 0)
    (folder,) = (settings.cache_dir / "flydsl").iterdir()
    (folder / level).chmod(0o777)
    with pytest.raises(KernelUnavailable, match="other users can write there"):
        launcher_of(new_memo(), Add(1), 0)


class Deprecated(Add):
    def build(self):
        warnings.warn("the compiler has its doubts", DeprecationWarning, stacklevel=1)
        return super().build()


@pytest.mark.filterwarnings("ignore:the compiler")
def test_warnings_as_errors_do_not_fail_a_compile(gpu, monkeypatch):
    warnings.simplefilter("error")
    monkeypatch.setattr(settings, "compile", "warn")
    memo = new_memo()
    with pytest.raises(NativeOpsWarning):  # ours is the one that the user has asked for
        launcher_of(memo, Deprecated(1), 0)
    assert run(launcher_of(memo, Deprecated(1), 0)) == [11, 21]
    assert warnings.filters[0][0] == "error"


def test_hip_errors_are_not_ignored(gpu):
    from native_flydsl import launch

    # Read before the load, after the load, and after each launch.
    errors = iter([0, 209, 1, 0, 0, 9])
    with mock.patch.object(launch, "hip_last_error", lambda: errors.__next__):
        with pytest.raises(KernelUnavailable, match="HIP error 209"):
            launcher_of(new_memo(), Add(1), 0)
        launcher = launcher_of(new_memo(), Add(1), 1)
    assert run(launcher) == [11, 21]
    with pytest.raises(KernelUnavailable, match="did not launch: HIP error 9"):
        run(launcher)
    assert gpu.current_device == 0
