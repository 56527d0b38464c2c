"""The kernels. Importing one imports the DSL."""
