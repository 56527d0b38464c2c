"""The launch that finishes the gradients of a convolution's filters and bias."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from native_core.kit.integers import least, power_above
from native_core.kit.plan import Launch, Output, Scratch, View
from native_core.kit.steps import Steps
from native_ops_image.spec import THREADS, FilterSumsSpec, SumsGrid

_PARTS_EACH = 4  # for a thread, which has them in flight together
_MOST_SLICES = 32  # which leaves a block's neighbouring sums a whole sector


class FilterGradients(NamedTuple):
    weight: View
    of_weight: Output | None
    of_bias: Output | None

    @property
    def sums(self) -> int:
        return self.weight.numel + self.weight.shape[0]

    def add_parts(self, steps: Steps, parts: Scratch, splits: int) -> None:
        slices = least(power_above(splits // _PARTS_EACH), _MOST_SLICES)
        grid = SumsGrid(self.sums, prod(self.weight.shape[1:]), splits, THREADS // slices)
        arguments = [parts, self.of_weight, self.of_bias, list(grid)]
        steps.launches.append(Launch(FilterSumsSpec(self.weight.dtype), arguments))
