"""Keeping our kernels reachable from an exported program."""
