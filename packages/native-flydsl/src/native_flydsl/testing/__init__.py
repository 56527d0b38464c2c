"""Run FlyDSL kernels without a GPU, by interpreting their gfx950 or gfx942 machine code.

    with Emulator("gfx950"):
        my_jit_function(x, out)  # CPU tensors

FlyDSL compiles and its host code launches as usual. From there:

    emulator     stands in for the HIP runtime, and `toolkit` for the rest of ROCm
    code_object  reads the ELF
    dispatch     runs each block's waves from barrier to barrier
    decode       turns machine words into steps, by way of `scalar`, `vector` and `transfer`
    registers    a wave's state, and how an operand names it
    memory       global memory and LDS, which raise the `faults`

It says nothing about speed, wait counts, hazards or the ordering of global memory.
"""

from native_flydsl.testing.emulator import Emulator, Launch
from native_flydsl.testing.faults import (
    Fault,
    LdsRace,
    OutOfBounds,
    UninitialisedLds,
    Unsupported,
)

__all__ = [
    "Emulator",
    "Fault",
    "Launch",
    "LdsRace",
    "OutOfBounds",
    "UninitialisedLds",
    "Unsupported",
]
