"""Apart from `kernels`, because op packages export it while `import torch` is running."""

from typing import NamedTuple


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    currsize: int
