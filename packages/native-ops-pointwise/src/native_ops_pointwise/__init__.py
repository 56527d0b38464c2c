"""Faster copies, arithmetic and masks for PyTorch on NVIDIA GPUs. Installing it is enough.

A call flows `ops` -> `plan` -> `tiling` -> `kernels`.
"""
