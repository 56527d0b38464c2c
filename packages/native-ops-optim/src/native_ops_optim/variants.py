"""Every kernel that the plans can choose."""

from __future__ import annotations

from collections.abc import Iterator

from native_core.kit.kernels import Spec
from native_core.kit.plan import Context
from native_ops_optim.spec import AdamSpec, NormsSpec, ScaleSpec, UploadSpec


def variants(at: Context) -> Iterator[Spec]:
    overlap = at.device.can_overlap
    yield UploadSpec(overlap)
    for dtype in "float32", "bfloat16", "float16":
        if "adam" in at.op:
            yield from (AdamSpec(dtype, amsgrad) for amsgrad in (False, True))
        else:
            yield NormsSpec(dtype, overlap) if "norm" in at.op else ScaleSpec(dtype)
