"""CuTeDSL kernels. `rows`, `columns`, `gradients` and `totals` are launched, and use the rest."""
