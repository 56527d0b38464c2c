"""The C++ gate, which answers a call without entering Python, at sizes seen before or not.

    encode    a tape and a program, as the words that C++ reads
    slot      the gate of one slot                               gate.cpp, memo.h, typed.h
    files     where the library lies; `build` makes it, and `link` loads it

The C++ twins of `plan/`: tape.h and recent.h for `tape`, arguments.h and call.h for `question`, and
program.h for `program`.

It is optional. Without it the Python router does the same things more slowly, and so takes fewer
ops: see `routing/gateless.py`.
"""
