"""The op kit: an op is its table, its plan and its kernels, and the kit does the rest.

For an op's author:

    table        `Op` and `register`, the only part that `import torch` loads
    plan         what a plan is given, and what it returns
    steps        a plan in the making
    integers     arithmetic that keeps a plan valid for other sizes
    axes         the fewest loops that walk several tensors together
    dtypes       element types
    accuracy     parts of an op's check of its results
    conformance  the tests that every op must pass, and `replaying` for an op's own tests
    workloads    the calls that `native-ops bench` times
    common       planning a call without running it, and the lists of kernels

For a backend's: `kernels`.
"""
