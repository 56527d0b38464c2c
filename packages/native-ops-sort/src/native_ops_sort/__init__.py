"""Faster sorting and selection for PyTorch on NVIDIA GPUs. Installing the package is enough.

A call flows `ops` -> `plan` -> `tiling` -> `kernels`. The kernels here select. Those that sort are
in `native_cutedsl.sorting`, since top-k uses them too.
"""
