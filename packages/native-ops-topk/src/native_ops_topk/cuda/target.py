"""The NVIDIA half of the front end's `Target`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from native_core.replay import INPUT, Replay, buffer
from native_core.tensors import address
from native_cutedsl.cache import KernelCache
from native_cutedsl.device import describe
from native_ops_topk.cuda.plan import Plan, plan
from native_ops_topk.cuda.specs import Groups, Radix, Register
from native_ops_topk.problem import Problem

__all__ = ["cache_info", "clear_cache", "describe", "plan", "prepare", "replay"]

# The gate cannot replay a call with `out=`. Below this many elements, aten finishes one in less
# time than Python takes to launch it.
SMALLEST_WITH_OUT = 1 << 14

_caches = {spec.family: KernelCache() for spec in (Register, Groups, Radix)}


def prepare(plan: Plan, problem: Problem, index: int) -> Callable[[Tensor, Tensor, Tensor], None]:
    launcher = _caches[plan.kernel].get(plan.spec, plan.arch)

    def launch(x: Tensor, values: Tensor, indices: Tensor) -> None:
        if plan.packs:
            sizes, strides, _ = zip(*problem.batch, (problem.n, problem.stride, 0), strict=True)
            x = x.as_strided(sizes, strides).contiguous()
        # The allocator reuses memory in stream order, so scratch may go once the launch is queued.
        scratch = x.new_empty(plan.scratch, dtype=torch.uint8) if plan.scratch else indices
        # Materialising a copy-on-write output moves an input that is a view of the same storage.
        outputs = values.data_ptr(), indices.data_ptr(), scratch.data_ptr()
        launcher(index, address(x), *outputs, *plan.scalars)

    return launch


def replay(plan: Plan, outputs: list[tuple[Sequence[int], torch.dtype]]) -> Replay | None:
    if plan.packs:
        return None
    buffers = [*outputs, ((plan.scratch,), torch.uint8)] if plan.scratch else outputs
    addresses = INPUT, buffer(0), buffer(1), buffer(len(buffers) - 1)
    return _caches[plan.kernel].replay(plan.spec, plan.arch, [*addresses, *plan.scalars], buffers)


def cache_info(kernel: str | None) -> tuple[int, ...]:
    counts = [cache.info() for family, cache in _caches.items() if kernel in (None, family)]
    return tuple(map(sum, zip((0, 0, 0), *counts, strict=True)))


def clear_cache() -> None:
    for cache in _caches.values():
        cache.clear()
