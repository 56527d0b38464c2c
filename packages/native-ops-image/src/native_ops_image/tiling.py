"""How a tensor's pixels and channels are cut into blocks. The bits of a result depend only on
whether it `suits_teams`.

Every list of dims here has three, from the last dim to the first.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from native_core.kit.integers import ceil_div, greatest, isqrt, least, round_up
from native_cutedsl.device import Device
from native_ops_image.plan.windows import Reach
from native_ops_image.spec import (
    ADAPTIVE,
    ENTRY_BYTES,
    PLANES,
    SLOT_BYTES,
    STRIDED,
    THREADS,
    Lines,
    slot_of,
)

if TYPE_CHECKING:
    from native_ops_image.plan.resample import Resampling

MOST_SHARED_BYTES = 48 << 10  # which every GPU allows

_TABLE_ENTRIES = 1536, 512  # along x and y: more would take room from the L1 cache
_BLOCKS_PER_SM = 24
"""Several waves, so that the last one, which is partly empty, costs little."""
_MOST_ITEMS = 16 * THREADS
"""For a block of the pixels kernel, or a round of the planes kernel, whose items have two lines.
Beside so many, writing the tables costs little."""
_MOST_ROUNDS = 8
_ROUND_COLUMNS = 4 * THREADS
"""In shared memory: a piece of four for each thread. Twice as many need fewer barriers, but take
room from the L1 cache, which a kernel that mostly reads cannot spare."""
_LINE_COLUMNS = 512

# With windows this large and so few targets, threads for pixels would leave most of the GPU idle.
_LARGE_WINDOW, _FEW_TARGETS = 256, 1 << 19
_MAXIMUM_WINDOW = 64  # up to here, one thread finds a maximum as soon as a team does


class Tiling(NamedTuple):
    rows: tuple[int, int, int]
    """Its size along each dim, and so the rows of that dim's table."""
    groups: int
    """The units of one sample."""
    block_units: int
    lanes: int
    """Neighbouring threads that share a pixel, or a line."""
    shared_bytes: int
    lines: Lines = Lines(0, 0, 0, 0)


def table_offsets(reaches: Sequence[Reach], rows: Sequence[int]) -> list[int]:
    """Where each table starts, and where the last one ends. A row has a header and its taps."""
    sizes = (n * (reach.taps + 1) * ENTRY_BYTES for reach, n in zip(reaches, rows, strict=True))
    return list(accumulate(sizes, initial=0))


def suits_teams(job: Resampling) -> bool:
    """For pooling over large windows. A mean's bits depend on its kernel, so the batch has no part
    in that choice."""
    if job.is_transposed or job.dims[0].window.kind not in (STRIDED, ADAPTIVE):
        return False
    along, *others = (dim.taps for dim in job.dims)
    window = along * prod(others)
    if job.combine == "largest":
        return window > _MAXIMUM_WINDOW and job.target.numel < least(window << 7, 1 << 15)
    # The other kernels add up a row of a window in one thread, and give each thread four planes.
    is_long = along > 32 * prod(others)
    return window >= _LARGE_WINDOW and (is_long or job.channels < PLANES or along >= 1024)


def suits_planes(
    reaches: Sequence[Reach], samples: int, channels: int, is_interleaved: bool
) -> bool:
    """That kernel reads every column, so the windows must not skip most of them."""
    along = reaches[0]
    if along.sources > 2 * along.taps * along.targets:
        return False
    if not is_interleaved:
        return True
    window = prod(reach.taps for reach in reaches)
    if channels <= PLANES:  # one thread then has whole pixels here too, and needs fewer taps
        return window >= 8
    targets = samples * channels * prod(reach.targets for reach in reaches)
    return window >= _LARGE_WINDOW and targets < _FEW_TARGETS


def choose_lines(
    reaches: Sequence[Reach], samples: int, channels: int, width: int, device: Device
) -> Tiling | None:
    """For the planes kernel. None if a line does not fit shared memory, or is mostly margin."""
    x, y, z = reaches
    tiles = greatest(ceil_div(x.sources, _LINE_COLUMNS), ceil_div(x.targets, THREADS))
    columns = _even(x.targets, least(ceil_div(x.targets, tiles), _most_rows(reaches, 0)))
    # The kernel's origin is rounded down twice: by up to two columns, and then to a whole piece.
    reached = ceil_div((columns - 1) * x.sources, x.targets) + x.before + x.after + 2 + width
    span = least(round_up(reached, width), x.sources)
    if x.sources <= 2 * x.targets and span > 8 * columns + 16:  # as with a wide padding
        return None
    pitch = ((slot_of(span - 1) + 1) | 1) * SLOT_BYTES  # odd, so that short lines spread over banks
    table_bytes = table_offsets(reaches, (columns, greatest(_most_rows(reaches, 1), 1), 1))[-1]
    mostly_reads = prod(r.sources for r in reaches) > 2 * prod(r.targets for r in reaches)
    room = least(
        _ROUND_COLUMNS * (1 if mostly_reads else 2) // greatest(span, 2),
        (MOST_SHARED_BYTES - SLOT_BYTES - table_bytes) // pitch,
    )

    groups = ceil_div(channels, PLANES)
    all_lines = samples * groups * z.targets * y.targets * ceil_div(x.targets, columns)
    filling = greatest(all_lines // (4 * device.sms), THREADS // greatest(span // width, columns))
    lines = greatest(least(room, 2 * _MOST_ITEMS // columns, filling), 1)
    rows = columns, _even(y.targets, least(lines, _most_rows(reaches, 1))), 1
    round_units = least(lines // rows[1], samples * groups)
    rounds = all_lines // (round_units * rows[1] * _BLOCKS_PER_SM * device.sms)
    block_units = round_units * greatest(least(rounds, _MOST_ROUNDS), 1)

    offset = round_up(table_offsets(reaches, rows)[-1], SLOT_BYTES)
    if (nbytes := offset + round_units * rows[1] * pitch) > MOST_SHARED_BYTES:
        return None
    layout = Lines(offset, pitch, round_units, x.sources - span)
    return Tiling(rows, groups, block_units, span // width, nbytes, layout)


def choose_pixels(
    reaches: Sequence[Reach],
    samples: int,
    pieces: int,
    thread_pieces: int,
    is_interleaved: bool,
    device: Device,
) -> Tiling:
    """For the pixels kernel. A tile near a square finds most of its taps in the L1 cache."""
    x, y, _ = reaches
    lanes = least(ceil_div(pieces, thread_pieces), THREADS) if is_interleaved else 1
    groups = ceil_div(pieces, lanes * thread_pieces)
    items = samples * groups * lanes * prod(reach.targets for reach in reaches)
    wanted = least(round_up(items // (_BLOCKS_PER_SM * device.sms) + 1, THREADS), _MOST_ITEMS)
    pixels = wanted // lanes
    across = greatest(isqrt(pixels), THREADS // lanes, pixels // y.targets)
    columns = _even(x.targets, least(across, _most_rows(reaches, 0)))
    rows = columns, _even(y.targets, least(pixels // columns, _most_rows(reaches, 1))), 1
    block_units = greatest(pixels // prod(rows), 1)
    return Tiling(rows, groups, block_units, lanes, table_offsets(reaches, rows)[-1])


def _most_rows(reaches: Sequence[Reach], dim: int) -> int:
    return _TABLE_ENTRIES[dim] // (reaches[dim].taps + 1)


def _even(size: int, most: int) -> int:
    """The length of the fewest equal tiles that cover `size`, each at most so long or else 1."""
    return ceil_div(size, ceil_div(size, greatest(most, 1)))
