"""The building blocks that kernels share. They know nothing of any op.

`sizes` and `tiles` are free of the DSL, so that plans can import them. Every other module imports
the DSL.
"""
