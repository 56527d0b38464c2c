"""Turn a spec into a shared library, in whichever process this is. It imports the DSL on demand."""

from __future__ import annotations

import inspect
import os
import shutil
import subprocess
import tempfile
from errno import ENOENT
from pathlib import Path
from typing import Any

from native_core.base import disk
from native_core.kit.kernels import Spec

SYMBOL = "launch"
#: The name by which a kernel asks for the shim. Raise its number if a function there changes.
SHIM_NAME = "libnative_ops_shim.so.1"
#: The functions of CuTeDSL's runtime and of tvm-ffi that shim.c has too.
SHIM_FUNCTIONS = (
    "CuteDSLRT_TVMFFISetRaisedCudaError",
    "TVMFFIErrorSetRaisedFromCStr",
    "TVMFFIErrorSetRaisedFromCStrParts",
    "_cuKernelGetAttribute",
    "_cudaDeviceGetAttribute",
    "_cudaKernelSetAttributeForDevice",
    "_cudaLaunchKernelEx",
    "_cudaLibraryGetKernel",
    "_cudaLibraryLoadData",
    "cuda_dialect_init_library_once",
    "cuda_dialect_unload_library_once",
)


def find_linker() -> str:
    if linker := shutil.which("ld"):
        return os.path.abspath(linker)
    raise FileNotFoundError(ENOENT, "there is no linker")


def compile_spec(spec: Spec, arch: str, *, to_call: bool = False) -> Any:
    from native_cutedsl import launch

    kernel = spec.build()
    _name_kernels(type(kernel))
    compiler = launch.compile_kernel if to_call else launch.compile_for_export
    return compiler(kernel, *launch.scalar_arguments(kernel), arch=arch)


def _name_kernels(kind: type) -> None:
    """Such as `native_ops_norm_rows_write_pieces`. The DSL would spell out every argument."""
    package = kind.__module__.partition(".")[0]
    if package.startswith("native_"):
        for name, method in inspect.getmembers(kind, lambda m: hasattr(m, "set_name_prefix")):
            words = dict.fromkeys([package, kind.__name__.lower(), *name.split("_")])
            if name != "__call__":
                prefix = "_".join(words)
                method.set_name_prefix(prefix, remove_cutlass_symbol=True, keep_mangled_name=False)


def save(compiled: Any, path: Path, linker: str, shim: Path | None) -> None:
    """Link `compiled` and publish it at `path` in one step, or raise OSError.

    It is linked with the shim, if there is one and that has all it needs, or else with the runtime.
    """
    _target_any_cpu(compiled.ir_module)
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        code, library = Path(work, "kernel.o"), Path(work, "kernel.so")
        compiled.export_to_c(str(code), SYMBOL, export_only_tvm_ffi_symbols=True)

        def links(libraries: list[str]) -> bool:
            command = [linker, "-shared", "-z", "noexecstack", "-o", str(library), "-s", str(code)]
            return subprocess.run([*command, *libraries], capture_output=True).returncode == 0

        if not ((shim and links(_with_shim(shim))) or links(_with_runtime())):
            raise OSError(None, "the linker failed")
        disk.publish(library, path)


def _with_shim(shim: Path) -> list[str]:
    """`-z defs` makes the link fail if the kernel calls anything more."""
    return [*(f"--wrap={name}" for name in SHIM_FUNCTIONS), "-z", "defs", str(shim), "-l:libc.so.6"]


def _with_runtime() -> list[str]:
    from cutlass import cute

    libraries = cute.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    return [*libraries, *(word for lib in libraries for word in ("-rpath", os.path.dirname(lib)))]


def _target_any_cpu(module: Any) -> None:
    """Or the host code uses every extension of this CPU, and is an illegal instruction on another.

    CuTeDSL 4.9 does the same when given `host_cpu=`, which 4.8 lacks.
    """
    from cutlass._mlir import ir

    baseline = "x86-64" if os.uname().machine == "x86_64" else "generic"
    with module.context:
        for function in module.body.operations:
            if function.operation.name == "llvm.func":
                attributes = function.attributes
                attributes["target_cpu"] = ir.StringAttr.get(baseline)
                attributes["target_features"] = ir.Attribute.parse("#llvm.target_features<[]>")
