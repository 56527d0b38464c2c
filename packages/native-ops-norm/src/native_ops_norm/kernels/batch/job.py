"""What all of batch norm's kernels are given, and how their teams join summaries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives import block, warp
from native_cutedsl.primitives.joins import Fields, Joiner, Slots
from native_cutedsl.primitives.loops import when
from native_cutedsl.primitives.memory import shared_base
from native_cutedsl.primitives.sizes import Level
from native_ops_norm.spec import BatchSettings, PerChannel, Strides

_WIDE = *Strides._fields, "middle_bytes"


class BatchJob(NamedTuple):
    inputs: tuple[Any, ...]
    """The addresses of the input and of the gradient."""
    result: Any
    scratch: Any
    small: PerChannel
    eps: Any
    momentum: Any
    settings: BatchSettings
    per_group: Level
    strides: tuple[Strides, ...]
    """Those of the input, the gradient and the result."""
    grid: Any
    inner: Level
    """What the kernel divides by most often: see its class."""


class BatchKernel:
    """A subclass names its `grid_type`, and starts its kernel in `launch`."""

    grid_type: type
    spec: Any

    @cute.jit
    def __call__(
        self,
        x: Int64,
        grad: Int64,
        result: Int64,
        scratch: Int64,
        weight: Int64,
        bias: Int64,
        running_mean: Int64,
        running_var: Int64,
        mean: Int64,
        rstd: Int64,
        weight_grad: Int64,
        bias_grad: Int64,
        product_sum: Int64,
        grad_sum: Int64,
        counts: Int64,
        eps: Float64,
        momentum: Float64,
        table: Int64,
        stream: CUstream,
    ) -> None:
        records = [BatchSettings, Level, Strides, Strides, Strides, self.grid_type, Level]
        settings, per_group, *strides, grid, inner = read_records(table, records, _WIDE)
        sums = weight_grad, bias_grad, product_sum, grad_sum, counts
        small = PerChannel(weight, bias, running_mean, running_var, mean, rstd, *sums)
        numbers = Float32(eps), Float32(momentum), settings, per_group, tuple(strides), grid, inner
        self.launch(BatchJob((x, grad), result, scratch, small, *numbers), stream)

    def launch(self, job: BatchJob, stream: CUstream) -> None:
        raise NotImplementedError

    def start(
        self, kernel: Any, blocks: Sequence[Int32], threads: Any, stream: CUstream, **options: Any
    ) -> None:
        kernel.launch(
            grid=(*blocks, 1, 1)[:3],
            block=(threads, 1, 1),
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            use_pdl=self.spec.overlap,
            stream=stream,
            **options,
        )

    def wait_unless_summarised(self, job: BatchJob) -> None:
        """For the launch that writes the result. If earlier ones of this call have read the inputs,
        it can read them too without waiting."""

        def wait(nothing: Fields) -> Fields:
            block.follow_previous_launch(self.spec.overlap)
            return nothing

        when(job.settings.summarises == 0, wait, ())


def join_team(joiner: Joiner, summary: Fields, lanes: Int32) -> Fields:
    """Give every thread the same summary of its team: part of a warp, or the whole block."""
    summary = joiner.over_lanes([summary], lanes)[0]
    first = warp.lane() & -lanes
    summary = tuple(warp.broadcast(field, first) for field in summary)
    slots = Slots(shared_base(), warp.SIZE)
    return when(
        lanes > warp.SIZE, lambda own: joiner.over_block(own, lanes >> 5, slots, True), summary
    )
