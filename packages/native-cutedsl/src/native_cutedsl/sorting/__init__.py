"""A stable sort of a tensor's rows, for any op that needs one: `plan.add_sort`.

    counted   short rows: each element counts those before it
    held      rows that fit shared memory: a radix sort there
    buckets   float32 rows of up to a few hundred thousand: a sample sort
    onesweep  other long rows: a radix sort through global memory, a pass for each digit

`spec`, `layout`, `tiling` and `plan` do not import the DSL. `layout`, `teams` and `samples` serve
selection's kernels too.
"""
