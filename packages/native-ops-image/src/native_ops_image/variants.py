"""Every kernel that the plans can choose."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import get_args

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.kernels import Spec
from native_core.kit.plan import Context
from native_cutedsl.primitives.sizes import VECTOR_BYTES
from native_cutedsl.sorting.plan import sort_specs
from native_ops_image.spec import (
    ADAPTIVE,
    PLANES,
    STRIDED,
    CellsSpec,
    Combine,
    CornersSpec,
    DepthwiseSpec,
    FilterSumsSpec,
    PixelsSpec,
    PlanesSpec,
    Role,
    SampleSpec,
    StemFiltersSpec,
    StemGradientSpec,
    StemSpec,
    TeamsSpec,
)

_DTYPES = "float32", "bfloat16", "float16"
_WORDS_IN_FLIGHT = 24  # for a thread: more would leave too few registers for its sums

DEPTHWISE_LENGTHS = 3, 5, 7
DEPTHWISE_STRIDES = 1, 2
STEM_WIDTHS = 4, 2, 1


def widths_of(combine: Combine, dtype: str) -> list[int]:
    """Widest first. A piece of indices must be one vector too."""
    most = VECTOR_BYTES // (ITEMSIZE[dtype] if combine == "sum" else 8)
    return [width for width in (8, 4, 2, 1) if width <= most]


def choose_unroll(spec: PixelsSpec | PlanesSpec, taps: int) -> int:
    """The taps that a thread loads before it uses one."""
    return next((unroll for unroll in _unrolls(spec) if unroll <= taps), _unrolls(spec)[-1])


def _unrolls(spec: PixelsSpec | PlanesSpec) -> list[int]:
    """Largest first."""
    if isinstance(spec, PixelsSpec) and spec.combine == "chosen":
        return [1]
    pieces = spec.pieces if isinstance(spec, PixelsSpec) else PLANES
    most = _WORDS_IN_FLIGHT // (pieces * max(spec.width * ITEMSIZE[spec.dtype] // 4, 1))
    return [unroll for unroll in (4, 3, 2) if unroll == 2 or (unroll <= most and spec.rank == 2)]


def variants(at: Context) -> Iterator[Spec]:
    """All ops but the convolutions share their kernels, so each lists them all."""
    windowed: list[PixelsSpec | PlanesSpec] = []
    for dtype, rank in product(_DTYPES, (2, 3)):
        windowed += (PlanesSpec(dtype, width, rank) for width in (4, 2, 1))
        for combine in get_args(Combine):
            windowed += (PixelsSpec(combine, dtype, w, rank) for w in widths_of(combine, dtype))
    yield from (replace(spec, unroll=unroll) for spec in windowed for unroll in _unrolls(spec))

    for dtype, kind in product(_DTYPES, (STRIDED, ADAPTIVE)):
        yield from (TeamsSpec(combine, dtype, kind) for combine in get_args(Combine)[:2])

    for dtype, flag in product(_DTYPES, (False, True)):
        yield CellsSpec(dtype, flag)
        for width in 4, 1:
            yield from (SampleSpec(dtype, width, flag), CornersSpec(dtype, width, flag))
    yield from sort_specs("int32", at.device)


def depthwise_widths(dtype: str, stride: int) -> list[int]:
    """Widest first. A thread has up to four outputs across."""
    return [w for w in (8, 4, 2, 1) if w <= min(4 * stride, VECTOR_BYTES // ITEMSIZE[dtype])]


def convolution_variants(at: Context) -> Iterator[Spec]:
    for role, dtype, length, stride in product(
        get_args(Role), _DTYPES, DEPTHWISE_LENGTHS, DEPTHWISE_STRIDES
    ):
        widths = depthwise_widths(dtype, stride)
        yield from (DepthwiseSpec(role, dtype, length, stride, width) for width in widths)
    yield from map(FilterSumsSpec, _DTYPES)
    overlap = at.device.can_overlap
    yield from (StemFiltersSpec(width, overlap) for width in STEM_WIDTHS)
    for dtype in _DTYPES[1:]:
        yield from (StemSpec(dtype, width, overlap) for width in STEM_WIDTHS)
        yield from (StemGradientSpec(dtype, is_last) for is_last in (False, True))
