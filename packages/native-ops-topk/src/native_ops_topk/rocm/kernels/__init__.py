"""The FlyDSL kernels. Importing any of these modules imports the DSL."""
