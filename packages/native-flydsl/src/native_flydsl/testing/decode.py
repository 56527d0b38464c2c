"""From machine code to instructions."""

from native_flydsl.testing import scalar, transfer, vector
from native_flydsl.testing.faults import Unsupported
from native_flydsl.testing.registers import Bits, Instruction, look_up

_LONG_ENCODINGS = {  # by the top six bits
    0b110000: transfer.decode_scalar,
    0b110100: vector.decode_long,
    0b110110: transfer.decode_lds,
    0b110111: transfer.decode_global,
    0b111000: transfer.decode_buffer,
}


def decode(code: bytes) -> dict[int, Instruction]:
    """Every instruction by its offset, so that an unknown one is found even if no test runs it."""
    program, offset = {}, 0
    while offset < len(code):
        bits = Bits.from_bytes(code[offset : offset + 8], "little")
        try:
            if not bits[31]:
                instruction = vector.decode_short(bits)
            elif not bits[30]:
                instruction = scalar.decode(bits)
            else:
                instruction = look_up(_LONG_ENCODINGS, "major", bits[31:26])(bits)
        except Unsupported as fault:
            raise Unsupported(f"{fault}, in the word {bits[31:0]:08X} at {offset:#x}") from None
        program[offset] = instruction
        offset += instruction.size
    return program
