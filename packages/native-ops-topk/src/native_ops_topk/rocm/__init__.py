"""Top-k on AMD GPUs.

Free of the DSL: `plan`, and `target`, which the front end calls.
Importing FlyDSL: the kernels `register` and `radix`, and their parts `rows` and `selection`.
"""
