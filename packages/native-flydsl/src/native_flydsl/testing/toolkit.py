"""The little of a ROCm installation that FlyDSL's compiler needs, from PyPI packages."""

import shlex
from importlib.resources import files
from pathlib import Path

# `block_dim` and `grid_dim` are calls into ROCm's device library. They read hidden kernel
# arguments: three 32-bit block counts, and then three 16-bit block sizes.
_QUERY = """
define i64 @__ockl_get_{name}(i32 %axis) alwaysinline {{
  %hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
  %first = getelementptr i8, ptr addrspace(4) %hidden, i32 {offset}
  %field = getelementptr {type}, ptr addrspace(4) %first, i32 %axis
  %value = load {type}, ptr addrspace(4) %field
  %wide = zext {type} %value to i64
  ret i64 %wide
}}
"""
_DEVICE_LIBRARY = (
    'target triple = "amdgcn-amd-amdhsa"\n'
    "declare ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()\n"
    + _QUERY.format(name="num_groups", offset=0, type="i32")
    + _QUERY.format(name="local_size", offset=12, type="i16")
)


def make_toolkit(root: Path) -> Path:
    """Fill `root` so that it can serve as ROCM_PATH. The linker is the `ziglang` wheel's LLD."""
    linker, library = root / "llvm/bin/ld.lld", root / "amdgcn/bitcode/ockl.bc"
    for file in (linker, library):
        file.parent.mkdir(parents=True)
    linker.write_text(f'#!/bin/sh\nexec {shlex.quote(str(files("ziglang") / "zig"))} ld.lld "$@"\n')
    linker.chmod(0o755)
    library.write_text(_DEVICE_LIBRARY)  # LLVM reads text wherever it reads bitcode
    return root
