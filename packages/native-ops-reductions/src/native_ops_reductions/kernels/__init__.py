"""The kernels, one for each way that a reduction can lie in memory. They import the DSL."""
