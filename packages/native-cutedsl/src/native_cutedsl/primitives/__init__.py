"""The building blocks that kernels share. They know nothing of any op.

`sizes` is free of the DSL, so that plans can import it. Every other module imports the DSL.
"""
