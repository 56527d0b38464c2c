"""Top-k on NVIDIA: `plan` and `tiling` pick a spec, and `kernels` build it."""
