"""Whether to take a call, and with which launches. Pure, and free of the DSL.

`copies`, `arithmetic` and `masks` read the ops' arguments, and `launches` has what they share.
`outputs` has aten's rules for results. What aten would refuse is declined, and so gets its error.
"""
