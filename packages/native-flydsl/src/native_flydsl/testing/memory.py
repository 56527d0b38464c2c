"""Global memory and LDS, with every access checked.

An access takes one address per active lane, and moves an array of shape (lanes, bytes).
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import numpy as np
import torch

from native_flydsl.launch import address
from native_flydsl.testing.faults import LdsRace, OutOfBounds, UninitialisedLds

_BYTES = np.arange(64)


class Region:
    """The bytes of a CPU tensor's elements. The gaps in a strided view are not part of it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        itemsize = tensor.element_size()
        strides = [stride * itemsize for stride in tensor.stride()]
        span = itemsize + sum((n - 1) * s for n, s in zip(tensor.shape, strides, strict=True))
        self.tensor = tensor
        self.start = address(tensor)
        self.data = np.asarray((ctypes.c_uint8 * span).from_address(self.start))
        self.is_element = None
        if not tensor.is_contiguous():
            self.is_element = np.zeros(span, bool)
            shape = (*tensor.shape, itemsize)
            np.lib.stride_tricks.as_strided(self.is_element, shape, (*strides, 1))[...] = True

    def offsets(self, addresses: np.ndarray, size: int) -> np.ndarray | None:
        """Where in `data` the accessed bytes are, if they are all in this region."""
        starts = addresses - self.start
        if starts.min() < 0 or starts.max() > len(self.data) - size:
            return None
        offsets = starts[:, None] + _BYTES[:size]
        return offsets if self.is_element is None or self.is_element[offsets].all() else None


class GlobalMemory:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._regions = [Region(tensor) for tensor in tensors if tensor.numel()]

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return np.concatenate([data[where] for data, where in self._find(addresses, size, "read")])

    def write(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for data, where in self._find(addresses, values.shape[1], "write"):
            data[where], values = values[: len(where)], values[len(where) :]

    def _find(self, addresses: np.ndarray, size: int, verb: str) -> list[tuple[np.ndarray, ...]]:
        for region in self._regions:
            if (offsets := region.offsets(addresses, size)) is not None:
                return [(region.data, offsets)]
        if len(addresses) > 1:  # the lanes may be in different tensors
            return [self._find(lane, size, verb)[0] for lane in addresses[:, None]]
        at = int(addresses[0])
        near = min(self._regions, key=lambda r: max(r.start - at, at - r.start - len(r.data)))
        raise OutOfBounds(
            f"a {size}-byte {verb} is outside every tensor: at byte {at - near.start} "
            f"of the nearest, a {near.tensor.dtype} of shape {tuple(near.tensor.shape)}"
        )


# What is known about a byte of LDS: whether it was ever written, and which of the 16 waves have
# read it, written it or updated it atomically since the last barrier.
_READ, _WRITE, _ATOMIC, _INITIALISED = (1 << 16 * field for field in range(4))
_CONFLICTS = {_READ: _WRITE | _ATOMIC, _WRITE: _READ | _WRITE | _ATOMIC, _ATOMIC: _READ | _WRITE}


class Lds:
    """A block's local data share. Races are found whichever wave happens to run first."""

    def __init__(self, size: int) -> None:
        self._data = np.full(size, 0xCD, np.uint8)
        self._state = np.zeros(size, np.int64)

    def barrier(self) -> None:
        self._state &= _INITIALISED

    def read(self, wave: int, addresses: np.ndarray, size: int) -> np.ndarray:
        return self._data[self._touch(wave, addresses, size, _READ)]

    def write(self, wave: int, addresses: np.ndarray, values: np.ndarray) -> None:
        offsets = self._touch(wave, addresses, values.shape[1], _WRITE)
        self._data[offsets] = values
        if (self._data[offsets] != values).any():
            raise LdsRace("lanes of one wave write different values to the same place in LDS")

    def update(self, wave: int, addresses: np.ndarray) -> np.ndarray:
        """Admit an atomic operation on words, and return all of LDS as words to perform it on."""
        self._touch(wave, addresses, 4, _ATOMIC)
        return self._data[: len(self._data) // 4 * 4].view(np.uint32)

    def _touch(self, wave: int, addresses: np.ndarray, size: int, kind: int) -> np.ndarray:
        if addresses.max() > len(self._data) - size:
            raise OutOfBounds(
                f"a {size}-byte access at {addresses.max()} is outside "
                f"the {len(self._data)} bytes of LDS"
            )
        offsets = addresses[:, None] + _BYTES[:size]
        state = self._state[offsets]
        conflicts = state & _CONFLICTS[kind] * (0xFFFF ^ 1 << wave)
        if conflicts.any():
            other = (int(conflicts[conflicts != 0][0]).bit_length() - 1) % 16
            raise LdsRace(
                f"waves {other} and {wave} both use LDS byte {offsets[conflicts != 0][0]}, "
                "with no barrier between"
            )
        self._state[offsets] = state | kind << wave | (_INITIALISED if kind == _WRITE else 0)
        if kind != _WRITE and state.min() < _INITIALISED:
            unwritten = offsets[state < _INITIALISED][0]
            raise UninitialisedLds(f"LDS byte {unwritten} is read before it is written")
        return offsets
