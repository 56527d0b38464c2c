"""Top-k on AMD GPUs.

Free of the DSL: `plan`, and the `specs` that it chooses among.
Importing FlyDSL: the kernels `register` and `radix`, and their parts `rows` and `selection`.
"""
