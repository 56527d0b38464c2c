"""Batch norm's kernels, which also serve a channels-last group norm.

`planes` walks a tensor whose channels are runs of memory, and `pixels` one whose channels lie side
by side. `combine` joins their partial summaries, and `formulas` has the arithmetic of all three.
"""
