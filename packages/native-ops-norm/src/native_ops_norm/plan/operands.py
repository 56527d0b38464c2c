"""A call's tensors as the kernels will see them. aten too copies a layout that it cannot walk."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from native_core.kit.axes import is_run
from native_core.kit.integers import gcd
from native_core.kit.plan import Decline, Reference, View
from native_core.kit.steps import Source, Steps
from native_ops_norm.spec import Recipe


class Norm(NamedTuple):
    """A norm's small tensors, and an op's settings."""

    weight: Source | None = None
    bias: Source | None = None
    mean: Reference | None = None
    rstd: Reference | None = None
    eps: float = 0.0
    is_safe: bool = False
    """See `RowGrid`."""

    @property
    def parameters(self) -> list[Reference | None]:
        return [source and source.reference for source in (self.weight, self.bias)]


def dense(steps: Steps, view: View | None, width: int = 1) -> Source | None:
    return view and steps.source(view, is_run(view.shape, view.strides) and starts_on(width, view))


def width_for(recipe: Recipe, *sizes: int) -> int:
    """The largest width that divides all of `sizes`. It affects the order of a row's additions."""
    return next(width for width in recipe.widths if gcd(width, *sizes) == width)


def starts_on(width: int, view: View) -> bool:
    """Whether the view's address is aligned to `width` elements."""
    return width == 1 or are_multiples(width, view.itemsize, [view.align], ())


def are_multiples(
    elements: int, itemsize: int, aligns: Iterable[int], sizes: Iterable[int]
) -> bool:
    """Whether accesses of `elements` elements are aligned, given these addresses and strides."""
    return gcd(elements, *(align // itemsize for align in aligns), *sizes) == elements


def unsupported_mask(mask: Sequence[bool], weight: View | None) -> Decline | None:
    """For the gradients of an input, a weight and a bias. With no weight, whether aten gives the
    last two depends on its version."""
    if not any(mask) or (any(mask[1:]) and not weight):
        return Decline("the mask asks for nothing, or for more than the input's with no weight")
    return None
