"""Faster gathers and scatters for PyTorch on NVIDIA GPUs. Installing the package is enough.

Every op here relates two tensors. The *table* is the one that is indexed: the input of a gather,
or the target of a scatter. The *dense* tensor is walked in full: a gather's result, or the values
that a scatter writes. A *piece* is what one thread moves at once, up to 16 bytes of a row.

A call flows `ops` -> `plan` -> `tiling` -> `kernels`.
"""
