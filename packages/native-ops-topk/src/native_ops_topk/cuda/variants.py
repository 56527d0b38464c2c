"""Every NVIDIA kernel that the plan can choose.

The shape chooses a kernel's configuration, and each is compiled for one dtype and one value of
`largest`. Integers are rarely asked for, so they have only a few configurations, which between them
take every shape.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import get_args

from native_core.kit.dtypes import FLOATS
from native_core.kit.kernels import Spec
from native_core.kit.plan import Context
from native_cutedsl.sorting.plan import sort_specs
from native_ops_topk.cuda.spec import (
    GroupsSpec,
    RadixSpec,
    RegisterSpec,
    TournamentSpec,
    TournamentStep,
)
from native_ops_topk.ops import DTYPES

_BOTH = False, True

# The lanes, quads, maxima and candidates of a `RegisterSpec`.
_FLOAT_TEAMS = [
    (lanes, quads, maxima, slots)
    for lanes, quads in product((4, 8, 16, 32), (2, 8))
    for maxima, slots in ((2, 1), (2, 2), (4, 2), (4, 4))
]
INTEGER_TEAMS = [(4, 8, 2, 2), (8, 8, 4, 4), (32, 8, 2, 2), (32, 8, 4, 4)]
"""The cheapest come first."""


def block_sizes(dtype: str) -> tuple[int, ...]:
    """The block sizes that a `GroupsSpec` is compiled for."""
    return (32, 128, 512, 1024) if dtype in FLOATS else (128, 1024)


def can_split(threads: int, strided: bool) -> bool:
    """A contiguous row that gets one warp is too short to pay for a second launch."""
    return strided or threads > 32


def variants(at: Context) -> Iterator[Spec]:
    overlap = at.device.can_overlap
    for dtype, largest in product(DTYPES, _BOTH):
        teams = _FLOAT_TEAMS if dtype in FLOATS else INTEGER_TEAMS
        yield from (RegisterSpec(dtype, largest, *team) for team in teams)
        for strided, threads in product(_BOTH, block_sizes(dtype)):
            for sorts in _BOTH:
                yield GroupsSpec(dtype, largest, strided, threads, False, False, sorts)
            if can_split(threads, strided):
                yield GroupsSpec(dtype, largest, strided, threads, True, overlap, True)
        for strided, sorts in product(_BOTH, _BOTH):
            yield RadixSpec(dtype, largest, strided, sorts, overlap)
    yield from map(TournamentSpec, get_args(TournamentStep))
    for dtype in *DTYPES, "int64":
        yield from sort_specs(dtype, at.device)
