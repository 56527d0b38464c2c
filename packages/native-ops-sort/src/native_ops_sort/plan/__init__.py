"""Whether to take a call, and with which kernels. Pure, and free of the DSL."""
