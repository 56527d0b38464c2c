"""A faster, exact `torch.topk`. Importing torch activates it; this module only has diagnostics."""

from importlib import import_module
from typing import Any, NamedTuple

__all__ = ["CacheInfo", "clear_topk_cache", "topk_cache_info"]


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    currsize: int


def topk_cache_info(kernel: str | None = None) -> CacheInfo:
    """Look-ups of this process's compiled kernels: all, or one family as `explain` names it."""
    counts = [(0, 0, 0), *(target.cache_info(kernel) for target in _targets())]
    return CacheInfo(*map(sum, zip(*counts, strict=True)))


def clear_topk_cache() -> None:
    """Forget this process's compiled kernels and their counts. The disk cache stays."""
    for target in _targets():
        target.clear_cache()


def _targets() -> list[Any]:
    from native_ops_topk.registration import installed_targets

    return [import_module(module) for module in installed_targets().values()]
