"""The NVIDIA backend of native-ops.

Host side, free of the DSL: `backend`, `device`, `cache`, `store`, `warm`.
Importing the DSL: `launch`, and the kernel primitives `ptx`, `memory`, `warp`, `block`, `order`.
"""
