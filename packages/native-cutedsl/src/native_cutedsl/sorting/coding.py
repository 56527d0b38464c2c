"""The words that a radix sort orders, and writing the elements that they stand for.

A word is 32 bits of a key, after the direction has been applied and the least key taken away. A
64-bit key that needs more is sorted by its low word, and then by its high word.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, Uint64

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives import warp
from native_cutedsl.primitives.joins import Fields, Joiner, Slots
from native_cutedsl.primitives.keys import (
    Key,
    element_of,
    is_shared,
    key_of,
    key_type,
    last_key,
    words_of,
)
from native_cutedsl.primitives.memory import Where, Words, shared_base, store_global, wide
from native_cutedsl.ptx import compute, larger, select, smaller
from native_cutedsl.sorting.spec import SORT_HEADER_BYTES, SortOptions
from native_cutedsl.sorting.teams import Row, load_element

PADDING = 0xFFFFFFFF
"""The word of padding. It sorts after every element, since it also starts after them."""

WORD_PASSES = 4


class Outputs(NamedTuple):
    values: Any
    indices: Any
    stride: Any
    options: SortOptions


class KeyCode(NamedTuple):
    """A key is sorted as `(key ^ flip) - least`, which has `passes` bytes."""

    flip: Key
    least: Key
    passes: Int32


def plain_code(dtype: str, options: SortOptions) -> KeyCode:
    zero = key_type(dtype)(0)
    flip = select(options.descending != 0, last_key(dtype), zero)
    return KeyCode(flip, zero, Int32(ITEMSIZE[dtype]))


def coded(element: Words, dtype: str, code: KeyCode) -> Key:
    return (key_of(element, dtype) ^ code.flip) - code.least


def word_for(element: Words, dtype: str, code: KeyCode, number: Int32) -> Uint32:
    """The word that pass `number` sorts by."""
    words = words_of(coded(element, dtype, code))
    return select(number < WORD_PASSES, words[0], words[-1])


def digit_of(word: Uint32, byte: Int32, again: bool = False) -> Int32:
    """A byte of the word. `again=True` spells the same instruction differently, so that the
    compiler recomputes the digit and does not keep it in a register."""
    return compute("prmt.b32", Int32, word, 0, Int32(byte) | (0x5550 if again else 0x4440))


# A range of keys is two `Int64`s, which order as the keys do.

_BIAS = 1 << 63

RANGE = Joiner(
    (Int64, Int64),
    lambda: (_BIAS - 1, -_BIAS),
    lambda a, b: (smaller(a[0], b[0]), larger(a[1], b[1])),
)


def widen_range(so_far: Fields, key: Key, exists: Boolean) -> Fields:
    signed = Int64(Uint64(key) ^ Uint64(_BIAS))
    wider = RANGE.add(so_far, (signed, signed))
    return tuple(select(exists, new, old) for new, old in zip(wider, so_far, strict=True))


def range_of_block(own: Fields, warps: Int32) -> Fields:
    """The range of the block's keys, for every thread. Contains one barrier."""
    slots = Slots(shared_base() + SORT_HEADER_BYTES // 2, warp.SIZE)
    return RANGE.over_block(RANGE.over_lanes([own], warp.SIZE)[0], warps, slots, everywhere=True)


def keys_of_range(bounds: Fields) -> list[Uint64]:
    return [Uint64(bound) ^ Uint64(_BIAS) for bound in bounds]


def code_for(plain: KeyCode, low: Uint64, high: Uint64) -> KeyCode:
    """The code for keys from `low` to `high`, which were found with the `plain` code."""
    return KeyCode(plain.flip, type(plain.flip)(low), _bytes_of(high - low))


def turning_code_for(plain: KeyCode, low: Uint64, high: Uint64) -> KeyCode:
    """As `code_for`, but it changes only a key's last digit, by a constant. So counts of the plain
    digits serve. A sort that needs the high word copies it unchanged, so nothing is subtracted."""
    for _ in range(2):  # rounding down may add a digit, once
        low &= Uint64(2**64 - 1) << Uint64(8 * _bytes_of(high - low) - 8)
    is_wide = high - low >> 32 != 0
    spread, low = select(is_wide, high ^ low, high - low), select(is_wide, 0, low)
    return KeyCode(plain.flip, type(plain.flip)(low), _bytes_of(spread))


def _bytes_of(spread: Uint64) -> Int32:
    return larger(71 - compute("clz.b64", Int32, spread) >> 3, Int32(1))


def decode(
    row: Row, dtype: str, code: KeyCode, word: Uint32, index: Int32, where: Boolean
) -> Words:
    """The element of a word. It is read again if the word does not determine all of its bits."""
    key = (key_type(dtype)(word) + code.least) ^ code.flip
    unknown = code.passes > WORD_PASSES if dtype == "int64" else is_shared(key, dtype)
    again = load_element(row, dtype, index, where & unknown)
    return [select(unknown, a, b) for a, b in zip(again, element_of(key, dtype), strict=True)]


def write_result(
    outputs: Outputs, row: Row, dtype: str, rank: Int32, element: Words, index: Int32, where: Where
) -> None:
    position, itemsize = row.target + wide(rank) * outputs.stride, ITEMSIZE[dtype]
    store_global(outputs.values + position * itemsize, element, where, itemsize)
    store_global(outputs.indices + position * 8, [index, 0], where)
