import ctypes
import subprocess
import sys
import types

import pytest
import torch
from packaging.version import Version

from native_core.plugin import settings
from native_core.torch_private.tensors import address
from native_cutedsl import backend, compiler
from native_cutedsl.compiler import find_obstacle
from native_cutedsl.device import resolve


def obstacle(cuda="13.0", dsl="4.8.1", ffi="0.1.16", driver=None, **libraries):
    """The obstacle of an install that is complete but for the arguments."""
    versions = {"nvidia-cutlass-dsl": dsl, "apache-tvm-ffi": ffi}
    for name in ("cu12", "cu13"):
        versions[f"nvidia-cutlass-dsl-libs-{name}"] = libraries.get(name, dsl)
    return find_obstacle(cuda, lambda name: versions[name] and Version(versions[name]), driver)


@pytest.mark.parametrize(
    "install",
    [
        {"dsl": "4.6.2", "ffi": "0.1.11"},
        {"dsl": "4.9.0"},
        {"cuda": "12.8"},
        {"cuda": "12.8", "cu13": None},
        {"cuda": None},
        {"cu12": None},
        {"cu13": None},
        {"cuda": "12.6", "driver": (12, 8)},
        {"driver": (13, 0), "cu12": None},
        {"cuda": "12.8", "driver": (13, 0), "cu12": None},
        {"driver": (14, 0)},
    ],
    ids=str,
)
def test_a_supported_install_has_no_obstacle(install):
    assert obstacle(**install) is None


IN_RANGE = 'pip install "nvidia-cutlass-dsl[cu13]>=4.6.2,<4.10" "apache-tvm-ffi>=0.1.11,<0.2"'
SAME_VERSION = 'pip install "nvidia-cutlass-dsl[cu13]==4.8.1"'


@pytest.mark.parametrize(
    "install, why, fix",
    [
        ({"dsl": None}, "CuTeDSL is not installed", IN_RANGE),
        ({"ffi": None}, "tvm-ffi is not installed", IN_RANGE),
        ({"dsl": "4.5.2"}, "CuTeDSL 4.5.2 is outside", IN_RANGE),
        ({"dsl": "4.10.0"}, "CuTeDSL 4.10.0 is outside", IN_RANGE),
        ({"dsl": "4.9.0.dev1"}, "dev1 is outside", IN_RANGE),
        ({"ffi": "0.1.10"}, "tvm-ffi 0.1.10 is outside", IN_RANGE),
        ({"ffi": "0.2.0"}, "tvm-ffi 0.2.0 is outside", IN_RANGE),
        ({"cuda": "12.8", "cu12": None}, "no libraries for CUDA 12.8", SAME_VERSION),
        ({"driver": (12, 9), "cu12": None}, "no libraries for CUDA 12.9", SAME_VERSION),
        ({"cu12": None, "cu13": None}, "no libraries for CUDA 13.0", SAME_VERSION),
        ({"cu13": "4.8.0"}, "4.8.1 has the CUDA 13 libraries of 4.8.0", SAME_VERSION),
    ],
)
def test_obstacles_say_why_and_name_the_fix(install, why, fix):
    found = obstacle(**install)
    assert why in found.why and found.fix == fix


@pytest.mark.parametrize("dsl", [None, "5.0.0"])
def test_a_python_without_a_wheel_is_not_told_to_install_one(monkeypatch, dsl):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    found = obstacle(dsl=dsl)
    assert "no wheel for Python 3.15" in found.fix and "pip" not in found.fix
    assert obstacle() is None


@pytest.fixture
def with_driver(monkeypatch):
    """The backend's obstacle, beside a driver library that has nothing but this one function."""

    def ask(version, status=0):
        def report(pointer):
            pointer._obj.value = version
            return status

        def load(name):
            assert name == "libcuda.so.1"
            if version is None:
                raise OSError(name)
            return types.SimpleNamespace(cuDriverGetVersion=report)

        monkeypatch.setattr(ctypes, "CDLL", load)
        return backend._obstacle.__wrapped__()

    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(compiler, "obstacle", lambda: None)
    return ask


def test_a_torch_without_cuda_is_an_obstacle(with_driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert with_driver(13000) == ("this torch is not a CUDA build", "install a CUDA build of torch")


@pytest.mark.parametrize("version, named", [(11080, "11.8"), (12040, "12.4"), (12060, "12.6")])
def test_an_old_driver_is_an_obstacle(with_driver, monkeypatch, version, named):
    monkeypatch.setattr(settings, "skip_version_check", True)
    found = with_driver(version)
    assert f"driver supports only CUDA {named}" in found.why and "575" in found.fix


@pytest.mark.parametrize("version", [12080, 12090, 13000, 13020])
def test_a_new_driver_is_none(with_driver, version):
    assert with_driver(version) is None


@pytest.mark.parametrize("version, status", [(None, 0), (0, 0), (12040, 34)])
def test_without_a_driver_or_with_its_stub_kernels_can_still_compile(with_driver, version, status):
    assert with_driver(version, status) is None


def test_the_version_check_can_be_skipped(monkeypatch):
    monkeypatch.setattr(settings, "skip_version_check", True)
    assert obstacle(dsl="5.0.0", ffi="0.2.0") is None
    assert obstacle(dsl=None) is not None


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
