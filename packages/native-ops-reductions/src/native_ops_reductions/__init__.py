"""Faster PyTorch reductions on NVIDIA GPUs. Installing the package is enough to use them.

A call flows `ops` -> `plan` -> `tiling` -> `kernels`. `reduce` runs a trait of your own.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from native_ops_reductions.custom import reduce

__all__ = ["reduce"]


def __getattr__(name: str) -> Any:
    if name == "reduce":  # on demand, because this module loads during `import torch`
        from native_ops_reductions.custom import reduce

        return reduce
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
