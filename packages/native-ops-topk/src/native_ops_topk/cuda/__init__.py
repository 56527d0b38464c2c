"""Top-k on NVIDIA: `plan` picks one of `specs`, which `kernels` build and `target` launches."""
