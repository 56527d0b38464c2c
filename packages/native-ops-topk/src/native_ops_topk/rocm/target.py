"""The AMD kernels as the top-k front end sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from native_flydsl.cache import CacheInfo, KernelCache
from native_flydsl.device import describe
from native_ops_topk.problem import Problem
from native_ops_topk.rocm.plan import Plan, plan

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cache_info", "clear_cache", "describe", "plan", "prepare"]

_CACHES = {"register": KernelCache(), "radix": KernelCache()}


def prepare(
    plan: Plan, problem: Problem, device_index: int
) -> Callable[[Tensor, Tensor, Tensor], None]:
    launcher = _CACHES[plan.kernel].get(plan.spec, device_index)
    a, b, c = plan.grid
    return lambda x, values, indices: launcher(
        x, values, indices,
        problem.n, problem.k, plan.log_lanes,
        a.size, b.size, c.size,
        a.stride, b.stride, c.stride,
        a.out_stride, b.out_stride, c.out_stride,
    )  # fmt: skip


def cache_info(kernel: str | None = None) -> CacheInfo:
    """The counts of one kernel, or of both. Another backend's kernel has none here."""
    infos = [cache.info() for name, cache in _CACHES.items() if kernel in (None, name)]
    return CacheInfo(*map(sum, zip(CacheInfo(0, 0, 0), *infos, strict=True)))


def clear_cache() -> None:
    for cache in _CACHES.values():
        cache.clear()
