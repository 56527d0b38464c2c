"""Whether to take a call, and with which launches. Pure, and free of the DSL.

`elementwise` reads the ops' arguments, and `outputs` has aten's rules for their results.
"""
