"""Every kernel that the plans can choose."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from native_core.kit.plan import Context
from native_cutedsl.sorting.plan import sort_specs
from native_ops_sort.ops import OPS
from native_ops_sort.spec import NETWORK_SIZES, BracketSpec, Mode, NarrowingSpec, NetworkSpec


def variants(at: Context) -> Iterator[Any]:
    dtypes = next(op.dtypes for op in OPS if op.name == at.op) or ()
    if at.op == "sort":
        yield from (spec for dtype in dtypes for spec in sort_specs(dtype, at.device))
        return
    modes: list[Mode] = ["quantile", "between"] if "quantile" in at.op else ["element"]
    for dtype, mode in product(dtypes, modes):
        yield from (NetworkSpec(dtype, mode, size) for size in NETWORK_SIZES)
        yield NarrowingSpec(dtype, mode)
        yield BracketSpec(dtype, mode, at.device.can_overlap)
