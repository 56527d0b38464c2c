"""Faster cumulative ops for PyTorch on NVIDIA GPUs. Installing the package is enough.

A call flows `ops` -> `plan` -> `tiling` -> `kernels`.
"""
