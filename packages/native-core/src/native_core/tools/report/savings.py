"""What a call saved: it is made again on random tensors of its layout, with and without us."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from native_core.base.interrupts import suppress_faults
from native_core.base.settings import settings
from native_core.plan.types import ALIGNMENT
from native_core.routing.ledger import CallRecord, Heard
from native_core.routing.switches import EVERY_BACKEND, Switches
from native_core.runtime import compiling
from native_core.torch_private import dispatcher, profiler
from native_core.torch_private.aliases import OpOverload, tree_leaves, tree_map_only
from native_core.torch_private.tensors import address

_REPEATS = 3


class _Layout:
    """Of a tensor, which it does not keep alive."""

    def __init__(self, x: torch.Tensor) -> None:
        self.view = x.shape, x.stride(), address(x) % ALIGNMENT // x.itemsize
        self.dtype, self.device = x.dtype, x.device

    def random(self) -> torch.Tensor:
        shape, strides, offset = self.view
        span = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        memory = torch.empty(offset + span, dtype=self.dtype, device=self.device)
        fill = memory.uniform_ if self.dtype.is_floating_point else memory.random_
        return fill(generator=torch.Generator(self.device)).as_strided(*self.view)


class Pattern(NamedTuple):
    overload: str
    arguments: Any

    @staticmethod
    def of(call: Heard) -> Pattern:
        return Pattern(call.overload, tree_map_only(torch.Tensor, _Layout, call[2:]))

    @property
    def takes_any_values(self) -> bool:
        """Not so if integers may be indices or give a size. Random ones would then be out of range,
        and a device assert would end every later use of the GPU."""
        others = [leaf for leaf in tree_leaves(self.arguments) if type(leaf) is _Layout][1:]
        has_indices = any(not layout.dtype.is_floating_point for layout in others)
        return not has_indices and torch.Tag.dynamic_output_shape not in self._op.tags

    @property
    def _op(self) -> OpOverload:
        library, _, name = self.overload.partition("::")
        return dispatcher.find_op(library, name)

    def saving(self, switches: Switches) -> float:
        """In nanoseconds of GPU time."""
        op = self._op
        args, kwargs = tree_map_only(_Layout, _Layout.random, self.arguments)
        totals = []
        # Forced, since a call that we took after a larger one would be declined alone.
        off = switches.during([EVERY_BACKEND], on=False)
        for switch in off, patch.object(settings, "force", True):
            with switch, compiling.wait_for_optional():
                op(*args, **kwargs)
                torch.cuda.synchronize()
                window = profiler.Window()
                try:
                    for _ in range(_REPEATS):
                        op(*args, **kwargs)
                finally:
                    totals.append(_quickest(window.close()))
        return totals[0] - totals[1]


def _quickest(trace: profiler.Trace) -> int:
    """Of the repeats. A kernel's time includes any turn that another process has on the GPU."""
    times = [span.gpu for span in sorted(trace.spans, key=lambda span: span.start) if span.gpu]
    each = len(times) // _REPEATS
    return min(sum(times[turn * each : (turn + 1) * each]) for turn in range(_REPEATS))


def measure(patterns: Mapping[CallRecord, Pattern], switches: Switches) -> dict[CallRecord, float]:
    """For one call of each. One that cannot be repeated, as for lack of memory, is left out."""
    savings = {}
    for call, pattern in patterns.items():
        with suppress_faults(Exception):
            if pattern.takes_any_values:
                savings[call] = pattern.saving(switches)
    return savings
