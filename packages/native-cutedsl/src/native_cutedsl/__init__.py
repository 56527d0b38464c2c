"""The NVIDIA backend of native-ops.

Host side, free of the DSL: `backend`, `device`, `cache`, `store`, `warm`, `primitives.sizes`.
A kernel that is not in the cache goes from `misses`, perhaps by way of `background`, through
`workers` to a `worker` process, which runs `build`. `guard` is for what must run in the user's.
Importing the DSL: `launch`, `ptx`, and the rest of `primitives`.
"""
