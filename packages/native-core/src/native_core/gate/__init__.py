"""The C++ gate, which answers a call without entering Python, at sizes seen before or not.

    tape      numbers that record what a plan does to them       tape.h, recent.h
    question  a call's sizes, strides and addresses, on a tape   arguments.h, call.h
    program   what answers a call, checked against the schema    program.h
    encode    a tape and a program, as the words that C++ reads
    slot      the gate of one slot                               gate.cpp, memo.h, typed.h
    files     where the library lies; `build` makes it, and `link` loads it

It is optional. Without it the Python router does the same things more slowly, and so takes fewer
ops: see `routing/gateless.py`.
"""
