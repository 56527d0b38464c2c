"""Faster softmax, norms and cross-entropy on NVIDIA GPUs. Installing the package is enough.

A call flows `ops` -> `plan` -> `tiling` -> `kernels`. Every op here summarises a row or a channel,
and then maps each of its elements with that summary. `kernels.formulas` says how for rows, and
`kernels.batch.formulas` for channels. The kernels are generic over those.
"""
