"""The CuTeDSL kernels. Importing any of these modules imports the DSL."""
