"""From a call to its launches.

`indexing` describes any of the ops in one way. `moves` and `sums` choose the kernels for such a
description, and the other modules hold the ops' own plans.
"""
