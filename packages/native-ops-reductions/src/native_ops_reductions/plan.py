"""Whether to take a call, and with which kernel. Pure, memoised, and free of the DSL."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from native_core.kit.dtypes import ITEMSIZE
from native_core.kit.integers import ceil_div
from native_core.plugin import Decline
from native_core.replay import INPUT, Replay, buffer
from native_core.tensors import address, type_name
from native_cutedsl.cache import KernelCache
from native_cutedsl.device import Device
from native_ops_reductions import geometry
from native_ops_reductions.gates import why_not_faster
from native_ops_reductions.layout import Axis, Layout, coalesce, normalise_dims, output_shape
from native_ops_reductions.recipes import Recipe, choose_recipe
from native_ops_reductions.spec import Spec
from native_ops_reductions.tiling import Tiling, choose_tiling

KERNELS = KernelCache()


@dataclass(frozen=True)
class Plan:
    kernel: str
    spec: Spec
    arch: str
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    scratch_bytes: int
    parameter: float
    table: tuple[int, ...]

    @cached_property
    def _packed_table(self) -> array[int]:
        return array("q", self.table)

    def run(self, x: Tensor, arguments: Mapping[str, Any]) -> Tensor | tuple[Tensor, ...]:
        """Reduce `x` into the tensors among the keyword `arguments`, or else into new ones."""
        launcher = KERNELS.get(self.spec, self.arch)
        results = [out for out in arguments.values() if isinstance(out, Tensor)]
        for out in results:
            if out.numel() == 0:
                out.resize_(self.shape)
        results = results or [x.new_empty(self.shape, dtype=dtype) for dtype in self.dtypes]
        scratch = x.new_empty(self.scratch_bytes, dtype=torch.uint8) if self.scratch_bytes else None
        table = self._packed_table  # held here, since another thread may be caching its own
        launcher(
            x.get_device(),
            address(x),
            results[0].data_ptr(),
            results[-1].data_ptr(),
            0 if scratch is None else scratch.data_ptr(),
            self.parameter,
            table.buffer_info()[0],
        )
        return results[0] if len(results) == 1 else tuple(results)

    def replay(self) -> Replay | None:
        """The launch that `run` makes, for core's C++ gate to repeat."""
        buffers = [(self.shape, dtype) for dtype in self.dtypes]
        results = buffer(0), buffer(len(buffers) - 1)
        if self.scratch_bytes:
            buffers.append(((self.scratch_bytes,), torch.uint8))
        arguments = INPUT, *results, buffer(len(buffers) - 1), self.parameter, list(self.table)
        return KERNELS.replay(self.spec, self.arch, arguments, buffers)


@lru_cache(maxsize=4096, typed=True)
def plan_op(
    op: str,
    shape: Sequence[int],
    strides: Sequence[int],
    source: torch.dtype,
    misalignment: int,
    dim: int | tuple[int, ...] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    number: Any,
    device: Device,
    force: bool,
) -> Plan | Decline:
    """Plan aten's `op`. `number` is its correction or its order."""
    if dim == () and op in ("any", "all", "logsumexp"):
        return Decline(f"to {op}, an empty list of dims does not mean all of them")
    if not isinstance(number, int | float | None):
        return Decline("the order or correction is not a real number")
    dims = normalise_dims(dim, len(shape))
    if dims is None:
        return Decline("a dim is out of range or repeated")
    count = math.prod(shape[d] for d in dims)
    if count < 2 or 0 in shape:
        return Decline("there is nothing to reduce")

    if op in ("max", "min") and dim is not None:
        op += ".dim"
    parameter = 1.0 if number is None else float(number)
    given = None if dtype is None else type_name(dtype)
    recipe = choose_recipe(
        op, type_name(source), given, parameter, count, math.prod(shape) // count
    )
    if isinstance(recipe, Decline):
        return recipe

    layout = coalesce(shape, strides, dims, indexed=recipe.idx is not None)
    tiling = choose_tiling(recipe, layout, misalignment, device)
    if not force and (reason := why_not_faster(recipe, layout, tiling, device)):
        return Decline(reason)
    return assemble(recipe, layout, tiling, output_shape(shape, dims, keepdim), parameter, device)


def assemble(
    recipe: Recipe,
    layout: Layout,
    tiling: Tiling,
    shape: tuple[int, ...],
    parameter: float,
    device: Device,
) -> Plan | Decline:
    kept, reduced = layout
    if tiling.family != "columns":  # count the innermost reduced axis in loads
        size, stride, place = reduced[0]
        reduced = (Axis(size // tiling.vector, stride * tiling.vector, place), *reduced[1:])
    length = math.prod(axis.size for axis in reduced)
    if max(len(kept), len(reduced)) > geometry.MAX_LEVELS:
        return Decline(f"the dims need more than {geometry.MAX_LEVELS} nested loops")
    if max(length, layout.outputs) > geometry.MAX_LENGTH:
        return Decline("too many outputs, or too many loads for one")

    merged = tiling.finish == "merge"
    grid = geometry.Grid(
        count=layout.count,
        length=length,
        outputs=layout.outputs,
        blocks=ceil_div(layout.outputs, tiling.block_outputs),
        threads=tiling.threads,
        lane_bits=tiling.lanes.bit_length() - 1,
        splits=tiling.splits,
        block_outputs=tiling.block_outputs,
        merge_bits=tiling.merge_lanes.bit_length() - 1,
        plane=8 * tiling.splits * layout.outputs if merged else 0,
    )
    overlap = merged and device.capability >= 90
    return Plan(
        kernel=tiling.family + ("" if tiling.finish == "block" else f"+{tiling.finish}"),
        spec=Spec(
            recipe,
            tiling.family,
            tiling.vector,
            tiling.unroll,
            len(reduced),
            tiling.finish,
            overlap,
        ),
        arch=device.arch,
        shape=shape,
        dtypes=tuple(getattr(torch, name) for name in recipe.results),
        scratch_bytes=grid.plane * recipe.fields,
        parameter=parameter,
        table=geometry.table(grid, kept, reduced, ITEMSIZE[recipe.source]),
    )
