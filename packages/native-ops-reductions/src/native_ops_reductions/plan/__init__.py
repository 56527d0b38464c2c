"""Whether to take a call, and with which launches. Pure, and free of the DSL.

`reduction` reads the ops' arguments, `recipes` and `sharing` choose the arithmetic, and `layout`
finds the loops. `invariant` takes the place of `tiling` in the batch-invariant mode.
"""
