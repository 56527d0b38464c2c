"""Top-k on NVIDIA: `plan` and `tiling` pick a spec, `kernels` build it, `target` launches it."""
