"""Operations across the waves of a block. All threads must take part."""

import flydsl.expr as fx

from native_flydsl import wave
from native_flydsl.control import Cell, Value, umax, umin, when
from native_flydsl.memory import Array


def thread() -> Value:
    return fx.Uint32(fx.thread_idx.x)


def wave_start() -> Value:
    """The first thread of this wave."""
    return wave.uniform(thread())


def barrier() -> None:
    fx.gpu.barrier()


def min_max(value: Value, threads: int, scratch: Array) -> tuple[Value, Value]:
    """The extremes of an unsigned word.

    `scratch` holds two words per wave, and is free again after the next barrier.
    """
    waves = threads // wave.LANES
    low, high = wave.reduce(value, umin, 2**32 - 1), wave.reduce(value, umax)
    with when(wave.lane() == 0):
        scratch[thread() // wave.LANES * 2] = low
        scratch[thread() // wave.LANES * 2 + 1] = high
    barrier()
    slot = (wave.lane() & (waves - 1)) * 2
    low, high = scratch[slot], scratch[slot + 1]
    for step in range(1, waves.bit_length()):
        low = umin(low, wave.exchange(low, 2**step - 1))
        high = umax(high, wave.exchange(high, 2**step - 1))
    return wave.uniform(low), wave.uniform(high)


def sort(key: Value, count: Value, threads: int, scratch: Array) -> Value:
    """Sort one key per thread, largest first. Threads from `count` on must hold 0.

    Every comparator points the same way, so that padding never moves, and the waves and rounds
    that would see nothing else are skipped. `scratch` holds two keys per thread, so that an
    exchange needs one barrier; before the first, a thread writes only `scratch[thread()]`.
    """
    held, half = Cell(key), 0
    has_keys = wave_start() < count
    with when(has_keys):
        held.value = wave.sort(key)
    for size in (wave.LANES << step for step in range(1, (threads // wave.LANES).bit_length())):
        with when(count > size // 2):
            strides = (size >> step for step in range(2, (size // wave.LANES).bit_length()))
            for mask in (size - 1, *strides):
                key = held.value
                scratch[half + thread()] = key
                barrier()
                other = scratch[half + (thread() ^ mask)]
                is_upper = (thread() & (1 << mask.bit_length() - 1)) != 0
                held.value = ((other > key) ^ is_upper).select(other, key)
                half ^= threads
            with when(has_keys):
                held.value = wave.merge(held.value, wave.LANES)
    return held.value
