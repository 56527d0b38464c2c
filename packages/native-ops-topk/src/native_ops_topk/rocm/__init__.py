"""Top-k on AMD: `plan` and `tiling` pick a spec, and `kernels` build it."""
