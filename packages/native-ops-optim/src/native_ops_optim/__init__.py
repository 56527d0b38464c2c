"""Faster fused Adam and gradient clipping on NVIDIA GPUs. Installing it is enough.

Each op takes lists of hundreds of tensors. A call first uploads a *table* of their sizes and
addresses. One launch then covers them all, with a block for each *chunk* of a tensor. That launch
is the only one that writes the user's tensors, so a failure never leaves an update half done.

A call flows `ops` -> `plan` -> `kernels`.
"""
