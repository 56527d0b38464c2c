"""From a call to its launches, in Python.

planner    calls an op's plan, and records its answer for the gate
execute    makes a program of a plan, and runs it
backend    what core knows of a kernel language
kernels    the kernels that this process has loaded
compiling  the rules for one that is missing; `sources` gives the key of a cached one
"""
