"""Everything that is compiled into a kernel."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from native_core.kit.dtypes import ITEMSIZE
from native_cutedsl.primitives.sizes import VECTOR_BYTES

DTYPES = "float32", "bfloat16", "float16"

Finish = Literal["block", "cluster", "split"]
"""What joins the work on one row: its block, its cluster of blocks, or a second launch."""


class Recipe(NamedTuple):
    """What is computed, wherever the elements lie."""

    kind: Literal["softmax", "log_softmax", "layer", "rms", "group"]
    backward: bool
    source: str
    """The dtype of the inputs and the weights."""
    result: str

    @property
    def inputs(self) -> int:
        """Tensors of the full size that it reads."""
        return 2 if self.backward else 1

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.source]

    @property
    def vector(self) -> int:
        """The elements that both a load and a store of 16 bytes can take."""
        return VECTOR_BYTES // max(self.itemsize, ITEMSIZE[self.result])

    def loads_vectors(self, width: int) -> bool:
        """Whether so many elements of an input are a whole load of 16 bytes."""
        return width * self.itemsize == VECTOR_BYTES

    @property
    def widths(self) -> list[int]:
        """What a thread can take together, widest first."""
        return sorted({self.vector, 4, 1}, reverse=True)

    @property
    def parameters(self) -> int:
        """A norm has a weight, and all but the RMS norm a bias."""
        return {"layer": 2, "group": 2, "rms": 1}.get(self.kind, 0)

    @property
    def statistics(self) -> str:
        """The dtype of the mean and rstd that a norm saves."""
        return self.source if self.kind == "group" else "float32"


class _Spec:
    def build(self) -> Any:
        name = type(self).__name__.removesuffix("Spec")
        return resolve_name(f"native_ops_norm.kernels.{name.lower()}:{name}")(self)


@dataclass(frozen=True)
class RowsSpec(_Spec):
    recipe: Recipe
    width: int
    """Elements that a thread takes together, of which a row's length is a multiple."""
    finish: Finish
    overlap: bool = False
    """Whether a launch may start before the one before it has ended."""
    streams: bool = False
    """The second input has no part in the summary, and is not brought on chip."""

    @property
    def held(self) -> int:
        """The inputs that are."""
        return self.recipe.inputs - self.streams


@dataclass(frozen=True)
class ColumnsSpec(_Spec):
    recipe: Recipe
    width: int
    """Neighbouring columns that a thread takes."""
    depth: int
    """Rows that it holds at once."""
    finish: Finish
    overlap: bool = False


@dataclass(frozen=True)
class GradientsSpec(_Spec):
    recipe: Recipe
    width: int
    slots: int
    """Loads of each input that a thread makes for a row."""
    whole: bool
    """A block sees whole rows, and writes the input's gradient too."""
    overlap: bool = False


@dataclass(frozen=True)
class TotalsSpec(_Spec):
    dtype: str
    planes: int
    """The weight's gradient, and if there are two, the bias's."""
    overlap: bool = False
