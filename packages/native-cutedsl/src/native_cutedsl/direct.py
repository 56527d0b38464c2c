"""A saved kernel launches through a pointer: to CuTeDSL's runtime, or to `gate/driver.h`."""

from __future__ import annotations

import ctypes
from ctypes import CDLL, c_void_p
from typing import Any

from native_cutedsl.versions import driver_version

POINTER = "native_ops_launcher"
_RUNTIME = "_cudaLaunchKernelEx"
_DRIVER = "cuCtxGetId", "cuKernelGetFunction", "cuLaunchKernelEx"  # in the order of `Driver`

_TYPE = "(!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32"
# CuTeDSL's exporter fails on an indirect `call`. LLVM makes one of an `invoke` that cannot unwind.
_THROUGH_POINTER = f"""
llvm.func @{_RUNTIME}{_TYPE}
llvm.func @__gcc_personality_v0(...) -> i32
llvm.mlir.global external @{POINTER}() : !llvm.ptr {{
  %runtime = llvm.mlir.addressof @{_RUNTIME} : !llvm.ptr
  llvm.return %runtime : !llvm.ptr
}}
llvm.func @through_pointer(%config: !llvm.ptr, %kernel: !llvm.ptr, %arguments: !llvm.ptr) -> i32
    attributes {{personality = @__gcc_personality_v0}} {{
  %pointer = llvm.mlir.addressof @{POINTER} : !llvm.ptr
  %launcher = llvm.load %pointer : !llvm.ptr -> !llvm.ptr
  %error = llvm.invoke %launcher(%config, %kernel, %arguments) to ^done unwind ^never
      : !llvm.ptr, {_TYPE}
^done:
  llvm.return %error : i32
^never:
  %unused = llvm.landingpad cleanup : i32
  llvm.unreachable
}}
"""


def add_pointer(module: Any) -> None:
    """Edit a compiled module's host code, before it is saved."""
    from cutlass._mlir import ir

    def redirect(op: Any) -> Any:
        if op.name == "llvm.call" and op.attributes["callee"].value == _RUNTIME:
            op.attributes["callee"] = ir.FlatSymbolRefAttr.get("through_pointer")
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(redirect)
        addition, declared = ir.Module.parse(_THROUGH_POINTER), ir.SymbolTable(module.operation)
        for op in list(addition.body.operations):
            if op.sym_name.value not in declared:
                module.body.append(op)


def turn_pointer(kernel: CDLL) -> None:
    """Without the gate, or without a GPU, it stays as it is."""
    from native_core.gate import link

    if driver_version() and not isinstance(gate := link.library(), str):
        driver = CDLL("libcuda.so.1")
        functions = [kernel[_RUNTIME], *(driver[name] for name in _DRIVER)]
        table = (c_void_p * len(functions))(*(ctypes.cast(f, c_void_p) for f in functions))
        c_void_p.in_dll(kernel, POINTER).value = gate.gate_launcher(table)
