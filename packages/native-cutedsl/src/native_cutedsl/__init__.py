"""The NVIDIA backend of native-ops.

Host side, free of the DSL: `backend`, `device`, `cache`, `warm`, `inventory`, `primitives.sizes`.
A kernel comes from the prebuilt `archives`, or from the disk cache of `store`. `loader` loads it,
and it launches through the `shim`. One that is in neither place goes from `misses` to a `worker`
process, which runs `build`. `guard` is for what must run in the user's process.
Importing the DSL: `launch`, `ptx`, and the rest of `primitives`.
"""
