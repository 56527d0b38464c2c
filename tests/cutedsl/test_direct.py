"""Launching through the driver: with a pretended one anywhere, and with the real one on a GPU."""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint64, c_void_p

import pytest
import torch

from native_core.gate.files import library_path
from native_cutedsl import direct, store
from native_cutedsl.cache import KernelCache
from native_cutedsl.device import describe

LAUNCH = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
CONFIG, ARGUMENTS, RUNTIME_ERROR = 11, 22, 7


def launch_on_pretended_driver(library, launches):
    """Each is a context or None, a kernel, and what fails. Gives the calls that each led to."""
    calls, now = [], {}

    @LAUNCH
    def runtime(config, kernel, arguments):
        calls[-1].append(("runtime", config, kernel, arguments))
        return RUNTIME_ERROR

    @CFUNCTYPE(c_int, c_void_p, POINTER(c_uint64))
    def context_id(context, result):
        result[0] = now["context"] or 0
        return context is not None or now["context"] is None

    @CFUNCTYPE(c_int, POINTER(c_uint64), c_void_p)
    def function_of(result, kernel):
        calls[-1].append("find")
        result[0] = kernel + now["context"]
        return now["fault"] == "find"

    @CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p)
    def driver(config, function, arguments, extra):
        calls[-1].append(("driver", config, function, arguments))
        return extra is not None or now["fault"] == "launch"

    gate, functions = ctypes.CDLL(library), (runtime, context_id, function_of, driver)
    gate.gate_launcher.restype = c_void_p
    table = (c_void_p * 4)(*(ctypes.cast(f, c_void_p) for f in functions))
    launch = LAUNCH(gate.gate_launcher(table))
    for now["context"], kernel, now["fault"] in launches:
        calls.append([])
        calls[-1].append(launch(CONFIG, kernel, ARGUMENTS))
    return calls


def test_each_context_has_its_own_function_and_the_runtime_gets_what_fails(gate, tmp_path):
    def on_driver(function):
        return ("driver", CONFIG, function, ARGUMENTS)

    on_runtime = [("runtime", CONFIG, 100, ARGUMENTS), RUNTIME_ERROR]
    expected = [
        ((None, 100, None), on_runtime),
        ((1, 100, "find"), ["find", *on_runtime]),
        ((1, 100, None), ["find", on_driver(101), 0]),
        ((1, 100, None), [on_driver(101), 0]),
        ((1, 100, "launch"), [on_driver(101), *on_runtime]),
        ((2, 100, None), ["find", on_driver(102), 0]),
        *(((2, k, None), ["find", on_driver(k + 2), 0]) for k in range(1000, 65000, 64)),
    ]
    launches, calls = map(list, zip(*expected, strict=True))
    own = shutil.copy(library_path(), tmp_path)  # each copy is told of a driver only once
    assert launch_on_pretended_driver(own, launches) == calls


@pytest.mark.compiles
def test_a_saved_kernel_launches_through_its_pointer(package, fetch, monkeypatch):
    monkeypatch.setattr(store, "turn_pointer", lambda kernel: None)
    fetch()
    kernel = ctypes.CDLL(str(store.entry_path(package.Fill(1), "sm_90")))
    runtime = ctypes.cast(kernel._cudaLaunchKernelEx, c_void_p)
    assert c_void_p.in_dll(kernel, direct.POINTER).value == runtime.value


@pytest.mark.gpu
def test_the_driver_gets_the_launch_and_a_new_thread_can_launch_too(gate, package):
    launch = KernelCache().get(package.Fill(5), describe(0).arch)
    x = torch.zeros(2, dtype=torch.int32, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, 0, x.data_ptr()).result()
    with torch.profiler.profile() as profile:
        launch(0, x[1:].data_ptr())
        assert x.tolist() == [5, 5]
    assert [e.name for e in profile.events() if "Launch" in e.name] == ["cuLaunchKernelEx"]
