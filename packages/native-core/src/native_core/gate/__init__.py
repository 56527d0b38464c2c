"""The C++ gate, which answers a repeated call without entering Python.

It is optional: `build` compiles `gate.cpp` into the cache, and `link` loads it with the routers if
it is there. Without it the Python router does all the same things, a few microseconds slower.
"""
