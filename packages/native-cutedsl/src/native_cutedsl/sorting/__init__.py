"""A stable sort of a tensor's rows, for any op that needs one: `plan.add_sort`.

    counted   short rows: each element counts those before it
    held      rows that fit shared memory: a radix sort there
    onesweep  longer rows: a radix sort through global memory, a launch for each digit

`spec`, `layout` and `plan` do not import the DSL. `layout` and `teams` serve selection's kernels
too.
"""
