"""What a plan is given and returns, and the program that it becomes. Nothing here runs a kernel.

op        an op's entry in its package's table
types     `View`, `Plan`, `Launch` and the rest of what a plan sees
tape      numbers that record what a plan does to them; `integers` is arithmetic on them
question  a call as a plan sees it, on a tape
outputs   where results go, for `out=` and in-place forms
program   a plan, fitted to one call's tensors
"""
