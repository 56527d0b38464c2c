"""Faster resizing, pooling, padding, `grid_sample` and some convolutions on NVIDIA GPUs.

Except in `grid_sample`, each output reads a *window* of the input along each spatial dim, and each
position in a window is a *tap*, with a weight. A gradient is the same kind of sum, over the
transposed windows. So a kernel reads a *source* and writes a *target*: the op's input and output,
or their gradients the other way round. A *piece* is what one thread loads at once.

A call flows `ops` -> `plan` -> `tiling` -> `kernels`.
"""
