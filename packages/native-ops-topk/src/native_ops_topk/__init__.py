"""A faster, exact `torch.topk`. Importing torch activates it; this module only has diagnostics."""

from typing import Any

from native_core.plugin import installed_backends
from native_core.runtime.counts import CacheInfo
from native_ops_topk.ops import OPS

__all__ = ["CacheInfo", "clear_topk_cache", "topk_cache_info"]


def topk_cache_info(kernel: str | None = None) -> CacheInfo:
    """Look-ups of this process's compiled kernels: all, or one family as `explain` names it."""

    def chosen(spec: Any) -> bool:
        return _is_ours(spec) and kernel in (None, spec.family)

    counts = [CacheInfo(0, 0, 0), *(memo.info(chosen) for memo in _memos())]
    return CacheInfo(*map(sum, zip(*counts, strict=True)))


def clear_topk_cache() -> None:
    """Forget this process's compiled kernels and their counts. The disk cache stays."""
    for memo in _memos():
        memo.clear(_is_ours)


def _is_ours(spec: object) -> bool:
    return type(spec).__module__.partition(".")[0] == __name__


def _memos() -> list[Any]:
    installed = installed_backends()
    return [installed[backend].kernels() for backend in OPS[0].plan if backend in installed]
