"""A kernel in an AMDGPU ELF. The layouts are in LLVM's "User Guide for AMDGPU Backend"."""

import io
import struct
from typing import Any

import msgpack  # type: ignore[import-untyped]
from elftools.elf.elffile import ELFFile

from native_flydsl.testing.decode import decode
from native_flydsl.testing.registers import Bits, refuse

ARCHES = {0x4C: "gfx942", 0x4F: "gfx950"}
"""By the machine field of `e_flags`."""

_KERNARG_POINTER = 1 << 3
_KEEPS_DENORMALS_AND_ROUNDS_TO_EVEN = 0xF0


class Kernel:
    def __init__(self, image: bytes, name: str) -> None:
        elf = ELFFile(io.BytesIO(image))
        notes: Any = elf.get_section_by_name(".note")
        kernels = msgpack.unpackb(next(notes.iter_notes())["n_descdata"])["amdhsa.kernels"]
        self.name = name
        self.arch = ARCHES.get(elf["e_flags"] & 0xFF)
        self.metadata: dict[str, Any] = next(k for k in kernels if k[".name"] == name)
        """The compiler's report, with keys such as `.vgpr_count` and `.vgpr_spill_count`."""

        resources_1, resources_2, properties, preload = map(
            Bits, struct.unpack_from("<IIHH", _symbol(elf, f"{name}.kd"), 48)
        )
        refuse(
            name,
            another_architecture=self.arch is None,
            scratch_memory=resources_2[0],
            dispatch_or_queue_pointers=properties & ~_KERNARG_POINTER,
            preloaded_arguments=preload,
            another_float_mode=resources_1[19:12] != _KEEPS_DENORMALS_AND_ROUNDS_TO_EVEN,
        )
        self.vgprs = 8 * (resources_1[5:0] + 1)
        self.first_block_id = resources_2[5:1]
        self.block_id_axes = [axis for axis in range(3) if resources_2[7 + axis]]
        self.program = decode(_symbol(elf, name))


def _symbol(elf: Any, name: str) -> bytes:
    (symbol,) = elf.get_section_by_name(".symtab").get_symbol_by_name(name)
    section = elf.get_section(symbol["st_shndx"])
    return section.data()[symbol["st_value"] - section["sh_addr"] :][: symbol["st_size"]]
