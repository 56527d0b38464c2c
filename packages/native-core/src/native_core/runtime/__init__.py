"""From a call to its launches, in Python.

planner    calls an op's plan, and makes a program of it
execute    runs a program
backend    what core knows of a kernel language
kernels    the kernels that this process has loaded
compiling  the rules for one that is missing; `sources` gives the key of a cached one
"""
