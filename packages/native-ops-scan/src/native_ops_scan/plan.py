"""From a call to a launch."""

from __future__ import annotations

from math import prod
from typing import Any

from native_core.kit.axes import is_run
from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.integers import ceil_div, greatest
from native_core.kit.plan import (
    ALIGNMENT,
    Context,
    Copy,
    Decline,
    Launch,
    Plan,
    Trivial,
    View,
    contiguous_strides,
)
from native_core.kit.steps import Source, Steps
from native_cutedsl.primitives.sizes import (
    FLAGGED_BYTES,
    LEVELS,
    VECTOR_BYTES,
    Level,
    chain_nodes,
    levels_of,
    table,
)
from native_cutedsl.primitives.tiles import Access, Tiles
from native_ops_scan import tiling
from native_ops_scan.spec import MAX_LENGTH, NODES, Grid, Recipe, ScanSpec
from native_ops_scan.variants import has_kernel, moves_vectors
from native_ops_scan.worth import no_gain


def accumulate(at: Context, x: View, dim: int, *, dtype: str | None = None) -> Plan | Decline:
    """`cumsum` and `cumprod`."""
    in_place = at.op.endswith("_")
    result = dtype or (x.dtype if in_place or x.dtype in FLOATS else "int64")
    if result not in ITEMSIZE or result == "bool" or (x.dtype in FLOATS and result not in FLOATS):
        return Decline(f"{x.dtype} is not accumulated as {result}")
    return _plan(at, x, dim, result)


def keep_dtype(at: Context, x: View, dim: int) -> Plan | Decline:
    """`logcumsumexp`, `cummax` and `cummin`."""
    return _plan(at, x, dim, x.dtype)


def _plan(at: Context, x: View, dim: int, result: str) -> Plan | Decline:
    if not -len(x.shape) <= dim < len(x.shape):
        return Decline(Trivial("the dim is out of range, or there is none"))
    dim %= len(x.shape)
    if x.shape[dim] < 2 or x.numel == 0:
        return Decline(Trivial("there is nothing to accumulate"))

    kind: Any = at.op.strip("_")
    steps = Steps(at.device)
    if has_kernel(kind, x.dtype, result):
        source = steps.source(x, _can_walk(x, dim))
    else:  # aten casts first too, so its scan and ours are weighed on the copy
        source = Source(steps.scratch(x.shape, result), contiguous_strides(x.shape))
        steps.launches.append(Copy(source.reference, x))
        x = View(x.shape, tuple(source.strides), result)

    is_long_row = x.shape[dim] > 2048 and prod(x.shape[dim + 1 :]) == 1
    run_bits = tiling.choose_run_bits(kind, x.dtype, result, is_long_row)
    recipe = Recipe(kind, x.dtype, result, run_bits)
    layout = tiling.lay_out(x.shape, source.strides, dim)
    if greatest(x.numel // x.shape[dim], x.shape[dim]) > MAX_LENGTH:
        return Decline("there are too many rows, or they are too long")
    bits = tiling.choose_tile(recipe, layout, at.device)
    body, access = _choose_access(recipe, layout, bits, source.align)
    if not at.force and (
        reason := no_gain(recipe, x, dim, access, layout.padding(bits), at.device)
    ):
        return reason
    tail = x.shape[dim] - body.dims[0].size
    tiles, *across = layout.counts(bits)
    chains = prod(across) * prod(axis.size for axis in layout.rest)
    if chains * tiles > MAX_LENGTH:
        return Decline("there are too many rows, or they are too long")

    chained, scratch, nodes, vectors = tiles > 1, None, 0, 0
    if chained:
        nodes = chain_nodes(tiles, 1 << bits[0] - recipe.run_bits)
        nbytes = (chains << bits[1] + bits[2]) * nodes * recipe.words * FLAGGED_BYTES
        vectors = ceil_div(NODES + nbytes, VECTOR_BYTES)
        scratch = steps.scratch([vectors * VECTOR_BYTES], "uint8")
    width = VECTOR_BYTES // ITEMSIZE[result] if access == "across" else 1
    sizes = table(
        Grid(tiles, tiling.blocks_ahead(recipe, bits, at.device), tail, nodes, vectors),
        *body.records(bits, recipe.room, width),
        *layout.strides(bits, 0),
        *layout.strides(bits, 1),
        *map(Level.of, [chains, *across]),
        *levels_of(layout.rest, 1, 1),
    )
    outputs = [steps.output(x.shape, dtype) for dtype in recipe.outputs]
    spec = ScanSpec(recipe, access, chained, chained and at.device.can_overlap)
    steps.launches.append(Launch(spec, [source.reference, outputs[0], outputs[-1], scratch, sizes]))
    steps.names.append(access + "+chain" * chained)
    return steps.plan(in_place=True)  # a block has read its tile before it writes any of it


def _can_walk(x: View, dim: int) -> bool:
    return is_run(x.shape, x.strides) or len(tiling.lay_out(x.shape, x.strides, dim).rest) <= LEVELS


def _choose_access(
    recipe: Recipe, layout: Tiles, bits: list[int], align: int
) -> tuple[Tiles, Access]:
    """The access, and the part of the layout that it covers: a single row may leave a tail."""
    if not moves_vectors(recipe):
        return layout, "single"
    sizes, (row, *across) = [ITEMSIZE[recipe.source], ITEMSIZE[recipe.result]], layout.dims
    body, width = layout, VECTOR_BYTES // min(sizes)
    if across[0].size == 1 and row.size >= width:
        body = layout._replace(dims=(row._replace(size=row.size & -width), *across))
    access = body.access(bits, 0, sizes[0], align)
    if access != "single" and access == body.access(bits, 1, sizes[1], ALIGNMENT):
        return body, access
    return layout, "single"
