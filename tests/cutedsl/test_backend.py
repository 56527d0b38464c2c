import subprocess
import sys

import pytest
import torch
from packaging.version import Version

from native_core.plugin import settings
from native_cutedsl.backend import find_obstacle
from native_cutedsl.device import resolve
from native_cutedsl.tensors import address

GOOD, FFI = Version("4.8.1"), Version("0.1.16")


def test_a_supported_install_has_no_obstacle():
    assert find_obstacle(True, GOOD, FFI) is None


@pytest.mark.parametrize(
    "install, why",
    [
        ((False, GOOD, FFI), "not a CUDA build"),
        ((True, None, FFI), "CuTeDSL is not installed"),
        ((True, GOOD, None), "tvm-ffi is not installed"),
        ((True, Version("4.2.0"), FFI), "4.2.0 is outside"),
        ((True, Version("5.0.0"), FFI), "5.0.0 is outside"),
        ((True, Version("4.9.0.dev1"), FFI), "dev1 is outside"),
    ],
)
def test_obstacles_say_why(install, why):
    assert why in find_obstacle(*install).why


def test_the_version_check_can_be_skipped(monkeypatch):
    monkeypatch.setattr(settings, "skip_version_check", True)
    assert find_obstacle(True, Version("5.0.0"), FFI) is None
    assert find_obstacle(True, None, FFI) is not None


def test_detection_imports_no_dsl_and_starts_no_cuda():
    code = (
        "import sys, torch; from native_core import cutedsl; cutedsl.available; cutedsl.version;"
        "sys.exit(bool({'cutlass', 'tvm_ffi'} & set(sys.modules)) or torch.cuda.is_initialized())"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "major, minor, arch", [(8, 0, "sm_80"), (8, 9, "sm_89"), (9, 0, "sm_90"), (12, 0, "sm_120")]
)
def test_arch(major, minor, arch):
    assert resolve(major, minor, 100, 99_000).arch == arch


def test_gpus_before_ampere_decline():
    assert "sm_75" in resolve(7, 5, 40, 65_536).reason


def test_reading_an_address_keeps_a_tensor_shared():
    source = torch.arange(10.0)
    expected = source[3:].data_ptr()
    shared = source._lazy_clone()
    assert address(shared[3:]) == expected
    assert torch._C._is_cow_tensor(shared)
