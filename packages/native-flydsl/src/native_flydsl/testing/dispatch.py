"""Run a grid: block after block, and in a block each wave from one barrier to the next."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from native_flydsl.testing.code_object import Kernel
from native_flydsl.testing.faults import Fault, LdsRace, UninitialisedLds
from native_flydsl.testing.memory import GlobalMemory, Lds
from native_flydsl.testing.registers import EXEC, LANE, Wave, mask_of

Shape = tuple[int, int, int]

_LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}
_MAX_STEPS = 5_000_000  # between two barriers; about ten seconds


class Dispatch:
    """One launch. `noise` fills the registers and shuffles the waves at every barrier."""

    def __init__(
        self,
        kernel: Kernel,
        grid: Shape,
        block: Shape,
        dynamic_lds: int,
        noise: np.random.Generator,
    ) -> None:
        self.kernel, self.grid, self.block, self.noise = kernel, grid, block, noise
        self.dynamic_lds = dynamic_lds
        self.lds_bytes = kernel.metadata[".group_segment_fixed_size"] + dynamic_lds
        self.instructions = 0
        if not 0 < math.prod(block) <= kernel.metadata[".max_flat_workgroup_size"] or 0 in grid:
            raise Fault(f"{kernel.name} cannot be launched with grid {grid} and block {block}")
        if self.lds_bytes > _LDS_BYTES[str(kernel.arch)]:
            raise Fault(f"{kernel.arch} does not have {self.lds_bytes} bytes of LDS")

    def run(self, arguments: Sequence[bytes], tensors: Iterable[torch.Tensor]) -> None:
        segment = self._argument_segment(arguments)
        memory = GlobalMemory([*tensors, segment])
        with np.errstate(all="ignore"):
            for z, y, x in itertools.product(*map(range, reversed(self.grid))):
                lds = Lds(self.lds_bytes)
                waves = self._start_waves((x, y, z), segment.data_ptr(), memory, lds)
                while waves:
                    waves = self._run_to_barrier((x, y, z), waves)
                    lds.barrier()

    def _argument_segment(self, arguments: Sequence[bytes]) -> torch.Tensor:
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": self.dynamic_lds}
        for axis, blocks, threads in zip("xyz", self.grid, self.block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": threads}
        # The compiler may widen the load of the last arguments to 64 bytes.
        segment = bytearray(self.kernel.metadata[".kernarg_segment_size"] + 64)
        for slot, value in itertools.zip_longest(self.kernel.metadata.get(".args", []), arguments):
            value = value or hidden.get(slot[".value_kind"], 0).to_bytes(slot[".size"], "little")
            segment[slot[".offset"] : slot[".offset"] + slot[".size"]] = value
        return torch.frombuffer(segment, dtype=torch.uint8).clone()

    def _start_waves(
        self, block: Shape, segment: int, memory: GlobalMemory, lds: Lds
    ) -> list[Wave]:
        kernel, (width, height, _), threads = self.kernel, self.block, math.prod(self.block)
        count = math.ceil(threads / 64)
        waves = [Wave(index, kernel.vgprs, memory, lds, self.noise) for index in range(count)]
        for wave in waves:
            thread = 64 * wave.index + LANE
            x, y, z = thread % width, thread // width % height, thread // (width * height)
            wave.v["u"][0] = x | y << 10 | z << 20
            wave.set_pair(EXEC, mask_of(thread < threads))
            wave.set_pair(0, segment)
            for register, axis in enumerate(kernel.block_id_axes, kernel.first_block_id):
                wave.s[register] = block[axis]
        return waves

    def _run_to_barrier(self, block: Shape, waves: list[Wave]) -> list[Wave]:
        """Return the waves that have not ended. A barrier does not wait for the others."""
        waiting, unwritten = [], None
        for wave in (waves[i] for i in self.noise.permutation(len(waves))):
            try:
                if self._run_wave(block, wave) == "barrier":
                    waiting.append(wave)
            except UninitialisedLds as fault:
                # If a later wave writes that byte, the real fault is a missing barrier.
                unwritten = unwritten or fault
            except Fault as fault:
                raise fault if isinstance(fault, LdsRace) or not unwritten else unwritten from None
        if unwritten:
            raise unwritten
        return waiting

    def _run_wave(self, block: Shape, wave: Wave) -> str:
        program = self.kernel.program
        try:
            for step in range(_MAX_STEPS):
                name, size, run = program[offset := wave.pc]
                wave.pc = offset + size
                if stop := run(wave):
                    self.instructions += step + 1
                    return stop
            raise Fault(f"no barrier or end in {_MAX_STEPS} instructions")
        except Fault as fault:
            place = f"{name} at {self.kernel.name}+{offset:#x}, block {block}, wave {wave.index}"
            raise type(fault)(f"{fault} ({place})") from None
