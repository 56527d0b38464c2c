"""One step of Adam or AdamW. Each operation is rounded, or fused, exactly as in aten's kernel.

The exception is Adam's own weight decay. aten fuses that product for some elements and not for
others, by their alignment, and we fuse it for all.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

from native_cutedsl.launch import DEFAULT_CARVEOUT, CUstream, read_records
from native_cutedsl.primitives.elements import get
from native_cutedsl.primitives.joins import Fields
from native_cutedsl.primitives.loops import when
from native_cutedsl.primitives.memory import load_global
from native_cutedsl.ptx import rounded, select
from native_ops_optim.kernels.chunks import Chunk, Table, Tile
from native_ops_optim.spec import THREADS, AdamOptions, AdamSpec

_GRADS = 1  # among the lists


class AdamJob(NamedTuple):
    table: Table
    options: AdamOptions
    rate_tensor: Any
    """This and the next two are addresses, or null."""
    grad_scale: Any
    found_inf: Any
    rate: Any
    beta1: Any
    beta2: Any
    decay: Any
    eps: Any


class Constants(NamedTuple):
    """Of one tensor's step."""

    step_size: Float32
    root_of_correction: Float32
    shrinkage: Float32
    """The share of a weight that decoupled decay takes away."""


class Adam:
    def __init__(self, spec: AdamSpec) -> None:
        self.spec, self.lists = spec, 4 + spec.amsgrad

    @cute.jit
    def __call__(
        self,
        table: Int64,
        length: Int32,
        blocks: Int32,
        rate_tensor: Int64,
        grad_scale: Int64,
        found_inf: Int64,
        rate: Float64,
        beta1: Float64,
        beta2: Float64,
        decay: Float64,
        eps: Float64,
        options: Int64,
        stream: CUstream,
    ) -> None:
        numbers = map(Float32, (rate, beta1, beta2, decay, eps))
        (flags,) = read_records(options, [AdamOptions])
        job = AdamJob(Table(table, length), flags, rate_tensor, grad_scale, found_inf, *numbers)
        self.adam(job).launch(
            grid=(blocks, 1, 1),
            block=(THREADS, 1, 1),
            min_blocks_per_mp=3,  # with more, half types spill registers
            preferred_smem_carveout=DEFAULT_CARVEOUT,
            stream=stream,
        )

    @cute.kernel
    def adam(self, job: AdamJob) -> None:
        if _number_at(job.found_inf) != 1.0:
            self.update_chunk(job)

    def update_chunk(self, job: AdamJob) -> None:
        chunk = Chunk(job.table, self.lists, self.spec.dtype, self.spec.chunk_bits)
        count = _number_at(job.table.address(self.lists, chunk.tensor))
        rate = select(job.rate_tensor != 0, _number_at(job.rate_tensor), job.rate)
        first, second = (
            rounded("sub", Float32(1), cute.math.pow(beta, count))
            for beta in (job.beta1, job.beta2)
        )
        constants = Constants(
            rounded("div", rate, first), rounded("sqrt", second), rounded("mul", rate, job.decay)
        )
        update = partial(self.update_tile, job, chunk, constants, _number_at(job.grad_scale))
        chunk.walk(update, (), unroll=1)

    def update_tile(
        self,
        job: AdamJob,
        chunk: Chunk,
        constants: Constants,
        scale: Float32,
        tiles: list[Tile],
        nothing: Fields,
    ) -> Fields:
        (tile,) = tiles
        weights, grads, *state = map(tile.load, chunk.starts)

        def unscale(grads: list[Float32]) -> list[Float32]:
            unscaled = [rounded("div", grad, scale) for grad in grads]
            tile.store(chunk.starts[_GRADS], unscaled)
            return unscaled

        grads = when(job.grad_scale != 0, unscale, grads)
        results = map(partial(_step, job, constants), weights, grads, *state)
        targets = [start for k, start in enumerate(chunk.starts) if k != _GRADS]
        for target, values in zip(targets, zip(*results, strict=True), strict=True):
            tile.store(target, values)
        return nothing


def _step(
    job: AdamJob,
    constants: Constants,
    weight: Float32,
    grad: Float32,
    mean: Float32,
    square: Float32,
    largest: Float32 | None = None,
) -> list[Float32]:
    """An element's new weight and state."""
    fma = partial(rounded, "fma")
    decays, decouples = job.decay != 0.0, job.options.decouples_decay != 0
    grad = select(job.options.maximizes != 0, -grad, grad)
    grad = select(decays & ~decouples, fma(weight, job.decay, grad), grad)
    weight = select(decays & decouples, fma(weight, -constants.shrinkage, weight), weight)

    squared = rounded("mul", grad, grad)
    mean = fma(job.beta1, mean, fma(-job.beta1, grad, grad))
    state = [mean, fma(job.beta2, square, fma(-job.beta2, squared, squared))]
    if largest is not None:
        state.append(select(largest < state[-1], state[-1], largest))
    spread = rounded("div", rounded("sqrt", state[-1]), constants.root_of_correction)
    change = rounded("div", rounded("mul", constants.step_size, mean), spread + job.eps)
    return [weight - change, *state]


def _number_at(address: Int64) -> Float32:
    """0 for a null pointer."""
    return get(load_global, address, Float32, address != 0)
