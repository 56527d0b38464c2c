"""Kernels launch through the shim: on a stand-in driver anywhere, and on the real one on a GPU."""

import re
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from native_core.plugin import KernelUnavailable, settings
from native_cutedsl import build, shim, store
from native_cutedsl.cache import KernelCache
from native_cutedsl.device import describe

pytestmark = pytest.mark.filterwarnings("ignore:Dynamic variable in block size")

PRELUDE = """
import ctypes, sys, threading
from native_cutedsl import loader

ctypes.CDLL(sys.argv[1])
driver, content = ctypes.CDLL("libcuda.so.1"), open(sys.argv[2], "rb").read()
failing = (ctypes.c_char * 64).in_dll(driver, "failing")

def attempt(kernel, *arguments):
    try:
        kernel.function(*arguments)
    except RuntimeError as error:
        print(error, flush=True)

kernel = loader.load_content(content)
"""


@dataclass(frozen=True)
class Spread:
    def build(self):
        from cutlass import Float64, Int32, cute

        from native_cutedsl.launch import CUstream

        class Kernel:
            @cute.jit
            def __call__(self, blocks: Int32, half_threads: Float64, stream: CUstream):
                block = [Int32(2 * half_threads), 1, 1]
                self.idle().launch(grid=[blocks, 1, 1], block=block, smem=64, stream=stream)

            @cute.kernel
            def idle(self):
                pass

        return Kernel()


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shim")
    shim.build_at(folder / "shim.so")
    compiled = build.compile_spec(Spread(), "sm_90")
    build.save(compiled, folder / "kernel.so", build.find_linker(), folder / "shim.so")
    return folder / "shim.so", folder / "kernel.so"


@pytest.fixture
def on_stand_in(python, libraries, stand_in_driver):
    """Run `source` with a loaded `kernel`. Gives what it and the driver have printed."""

    def run(source):
        ending = "\nassert not {'cutlass', 'tvm_ffi', 'torch'} & set(sys.modules)"
        code = PRELUDE + textwrap.dedent(source) + ending
        return python.code(code, *libraries, LD_LIBRARY_PATH=stand_in_driver).stdout.splitlines()

    return run


def test_the_shim_has_exactly_the_functions_that_kernels_are_linked_for():
    defined = re.findall(r"EXPORT \w+ __wrap_(\w+)\(", shim.SOURCE.read_text())
    assert sorted(defined) == sorted(build.SHIM_FUNCTIONS)


@pytest.mark.compiles
def test_a_kernel_is_loaded_once_and_prepared_for_each_device_that_it_meets(on_stand_in):
    assert on_stand_in(
        """
        print("nothing so far", flush=True)
        for blocks, context in enumerate([3, 3, 1, 3], 1):
            driver.cuCtxSetCurrent(context)
            kernel.function(blocks, 16.5, 77)
        """
    ) == [
        "nothing so far",
        "load",
        "allow 1002 bytes on device 2",
        "launch 1003: 1 blocks of 33 on stream 77",
        "launch 1003: 2 blocks of 33 on stream 77",
        "allow 1000 bytes on device 0",
        "launch 1001: 3 blocks of 33 on stream 77",
        "launch 1003: 4 blocks of 33 on stream 77",
    ]


@pytest.mark.compiles
def test_threads_that_race_load_it_once_and_one_without_a_context_gets_device_0(on_stand_in):
    lines = on_stand_in(
        """
        def work(context):
            driver.cuCtxSetCurrent(context)
            for _ in range(50):
                kernel.function(1, 16, context)

        threads = [threading.Thread(target=work, args=[number % 3]) for number in range(12)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        """
    )
    assert {line: lines.count(line) for line in lines} == {
        "load": 1,
        "allow 1000 bytes on device 0": 1,
        "allow 1001 bytes on device 1": 1,
        "launch 1001: 1 blocks of 32 on stream 0": 200,
        "launch 1001: 1 blocks of 32 on stream 1": 200,
        "launch 1002: 1 blocks of 32 on stream 2": 200,
    }
    first_launch = lines.index("launch 1002: 1 blocks of 32 on stream 2")
    assert lines.index("allow 1001 bytes on device 1") < first_launch


@pytest.mark.compiles
def test_each_load_from_memory_is_a_kernel_of_its_own(on_stand_in):
    """There are more of them than a thread remembers functions for."""
    lines = on_stand_in(
        """
        import os
        before = os.listdir("/proc/self/fd")
        kernels = [loader.load_content(content) for _ in range(150)]
        assert len({kernel.c_address for kernel in kernels}) == 150
        assert os.listdir("/proc/self/fd") == before
        for kernel in kernels * 2:
            kernel.function(1, 1, 0)
        """
    )
    functions = [line.split()[1] for line in lines if line.startswith("launch")]
    assert functions == [f"{number}001:" for number in range(1, 151)] * 2


@pytest.mark.compiles
@pytest.mark.parametrize(
    "function",
    [
        *("cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuCtxGetId", "cuCtxGetDevice"),
        *("cuLibraryLoadData", "cuLibraryGetKernel", "cuDeviceGetAttribute"),
        *("cuKernelGetAttribute", "cuKernelSetAttribute", "cuLaunchKernelEx"),
    ],
)
def test_a_driver_error_is_raised_by_name_and_does_not_last(on_stand_in, function):
    lines = on_stand_in(
        f"""
        failing.value = b"{function}"
        attempt(kernel, 1, 1, 0)
        failing.value = b""
        attempt(kernel, 2, 1, 0)
        """
    )
    assert lines.count("load") == lines.count("CUDA_ERROR_OUT_OF_MEMORY (2)") == 1
    assert [line for line in lines if "launch" in line] == [
        "launch 1001: 2 blocks of 2 on stream 0"
    ]


@pytest.mark.compiles
def test_without_its_function_the_driver_gets_the_kernel_itself(on_stand_in):
    lines = on_stand_in("failing.value = b'cuKernelGetFunction'; kernel.function(1, 1, 0)")
    assert lines[-1] == "launch 1000: 1 blocks of 2 on stream 0"


@pytest.mark.compiles
def test_wrong_arguments_are_refused_with_the_reason(on_stand_in):
    too_few, mistyped = on_stand_in("attempt(kernel, 1); attempt(kernel, 1.5, 1, 0)")
    assert too_few.startswith("Expects 3 parameters") and mistyped.endswith("expected int")


def needed_libraries(path):
    return re.findall(r"NEEDED +(\S+)", subprocess.check_output(["objdump", "-p", path], text=True))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "lacking, library",
    [(None, build.SHIM_NAME), ("compiler", "libtvm_ffi.so"), ("function", "libtvm_ffi.so")],
)
def test_the_runtime_stands_in_where_the_shim_cannot(package, monkeypatch, lacking, library):
    if lacking == "compiler":
        monkeypatch.setenv("CC", "false")
    if lacking == "function":
        monkeypatch.setattr(build, "SHIM_FUNCTIONS", build.SHIM_FUNCTIONS[:-1])
    spec, path = package.Fill(1), store.claim_entry(package.Fill(1), "sm_90")
    build.save(build.compile_spec(spec, "sm_90"), path, build.find_linker(), shim.find())
    assert library in needed_libraries(path)
    with pytest.raises(RuntimeError, match="Expects 2 parameters"):
        store.load(path).function()


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["cc", "false"])
def test_a_new_thread_can_launch_and_an_error_becomes_the_fallback(package, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("native_core.base.prebuilt.PACKAGE", "not_installed")
    kernels, arch = KernelCache(), describe(0).arch
    launch = kernels.find(package.Fill(5), arch).launch
    assert (settings.cache_dir / "shim" / shim.library_name()).exists() == (compiler == "cc")
    x = torch.zeros(2, dtype=torch.int32, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, 0, x.data_ptr()).result()

    spread = Spread()
    path = settings.cache_dir / "spread.so"
    build.save(build.compile_spec(spread, arch), path, build.find_linker(), shim.find())
    monkeypatch.setattr("native_cutedsl.cache._obtain", lambda *_: store.load(path))
    # The shim names the error, and CuTeDSL's runtime may give only its number.
    error = "invalid" if compiler == "cc" else "(invalid|code: 1$)"
    with pytest.raises(KernelUnavailable, match=f"(?i)did not launch.*{error}"):
        kernels.find(spread, arch).launch(0, 1, 4096.0)  # no block has 8,192 threads

    launch(0, x[1:].data_ptr())
    assert x.tolist() == [5, 5]
