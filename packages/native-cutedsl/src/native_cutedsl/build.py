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

from native_core import disk
from native_core.kit.kernels import Spec
from native_cutedsl.store import SYMBOL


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


def save(compiled: Any, path: Path, linker: str) -> None:
    """Link `compiled` and publish it at `path` in one step, or raise OSError."""
    from cutlass import cute

    libraries = cute.runtime.find_runtime_libraries(enable_tvm_ffi=True)
    search = [word for lib in libraries for word in ("-rpath", os.path.dirname(lib))]
    _target_any_cpu(compiled.ir_module)
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        code, library = Path(work, "kernel.o"), Path(work, "kernel.so")
        compiled.export_to_c(str(code), SYMBOL, export_only_tvm_ffi_symbols=True)
        link = [linker, "-shared", "-z", "noexecstack", "-o", str(library), str(code)]
        if subprocess.run([*link, *libraries, *search], capture_output=True).returncode:
            raise OSError(None, "the linker failed")
        disk.publish(library, path)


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
