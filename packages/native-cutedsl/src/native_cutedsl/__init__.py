"""The NVIDIA backend of native-ops.

Host side, free of the DSL: `backend`, `device`, `cache`, `store`, `warm`, `primitives.sizes`.
Importing the DSL: `launch`, `ptx`, and the rest of `primitives`.
"""
