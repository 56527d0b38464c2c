"""The CuTeDSL kernels. Importing one imports the DSL."""
