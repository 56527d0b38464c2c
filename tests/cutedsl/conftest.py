import importlib
import os
import warnings

import pytest

from native_core.plugin import settings

SPEC = """
import os, sys, time
from dataclasses import dataclass
from pathlib import Path

kernel, log, hold = (Path(__file__).with_name(name) for name in ("kernel.py", "log", "hold"))

def builds():
    "For each build so far: the process, the GPUs that it sees, and whether it has torch."
    return [eval(line) for line in log.read_text().splitlines()] if log.exists() else []

@dataclass(frozen=True)
class Fill:
    value: int

    def build(self):
        with log.open("a") as file:
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
            print((os.getpid(), gpus, "torch" in sys.modules), file=file)
        while hold.exists():
            time.sleep(0.01)
        from {package}.kernel import Kernel
        return Kernel(self.value)
"""
KERNEL = """
from native_cutedsl.launch import CUstream
from cutlass import Int64, cute
from native_cutedsl.primitives.memory import store_global

class Kernel:
    def __init__(self, value):
        self.value = int(value)

    @cute.jit
    def __call__(self, address: Int64, stream: CUstream):
        self.fill(address).launch(grid=[1, 1, 1], block=[1, 1, 1], stream=stream)

    @cute.kernel
    def fill(self, address: Int64):
        store_global(address, [self.value])
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A third party's kernel package, and an empty cache. Builds wait while its `hold` exists."""
    name = f"kernels_{os.urandom(4).hex()}"
    (folder := tmp_path / "installed" / name).mkdir(parents=True)
    (folder / "__init__.py").write_text(SPEC.format(package=name))
    (folder / "kernel.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setenv("PYTHONPATH", str(folder.parent), prepend=os.pathsep)
    monkeypatch.setenv("NATIVE_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(settings, "cache_dir", tmp_path / "cache")
    module = importlib.import_module(name)
    yield module
    module.hold.unlink(missing_ok=True)


@pytest.fixture
def fetch(package):
    """Get a kernel as a new process would. Gives whether it was compiled, and the warnings."""
    from native_cutedsl.cache import KernelCache

    def get(value=1, arch="sm_90"):
        before = package.builds()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            KernelCache().find(package.Fill(value), arch)
        ours = [str(w.message) for w in caught if w.category.__name__ == "NativeOpsWarning"]
        return package.builds() != before, ours

    return get
