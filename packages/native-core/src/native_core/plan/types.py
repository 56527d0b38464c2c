"""What a plan is given, and the data that it returns. Authors import these from `kit.plan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from native_core.base.dtypes import ITEMSIZE, type_name
from native_core.plan.integers import gcd, greatest

if TYPE_CHECKING:
    from torch import Tensor

#: New tensors start at a multiple of this many bytes, and no `View` claims more.
ALIGNMENT = 16


class Spec(Protocol):
    """A frozen dataclass or named tuple whose `repr`, with its package's source, determines a
    kernel. One for which that is not so, as it holds a user's code, sets `persistent = False`."""

    def build(self) -> Any:
        """What the backend compiles."""


class Context(NamedTuple):
    op: str
    """Its name in the table, for a plan that serves several."""
    device: Any
    """The backend's description of the device."""
    force: bool = False
    """NATIVE_OPS_FORCE: take the call even if it would not gain."""
    default_dtype: str = "float32"
    invariant: bool = False
    """The bits of a result may depend on its own row's values and sizes, but not on the other dims,
    strides or alignment. `force` is then set too."""
    deterministic: bool = False
    """`torch.use_deterministic_algorithms` is on, perhaps with `warn_only`."""
    needs_gradient: bool = False
    """This and `autocast` can be set only for an op that `has_body`."""
    autocast: bool = False


class View(NamedTuple):
    """A tensor argument. Given to a launch, it stands for the address of its first element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    align: int = ALIGNMENT
    """The largest power of two, up to 16, that divides its address."""
    slot: int = 0
    """Its place among the call's tensors."""

    @staticmethod
    def of(tensor: Tensor) -> View:
        """Of a call's first tensor, which may be on the meta device."""
        from native_core.torch_private.tensors import address  # a compiler's process has no torch

        align = gcd(address(tensor), ALIGNMENT)
        return View(tuple(tensor.shape), tensor.stride(), type_name(tensor.dtype), align)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]


class Allocate(NamedTuple):
    """A new tensor. As an output, it may turn out to be the caller's `out=`."""

    shape: Sequence[int]
    dtype: str
    strides: Sequence[int] | None = None
    """Of a dense layout. None means contiguous."""
    align: int = ALIGNMENT
    """What the kernels need of its address. With less, they write more `out=` tensors directly."""


class Output(NamedTuple):
    """Stands for one of `Plan.outputs`."""

    number: int


class Scratch(NamedTuple):
    """Stands for one of `Plan.scratch`."""

    number: int


Reference = View | Output | Scratch


class Part(NamedTuple):
    """As an item of `Plan.scratch`: a contiguous tensor inside an earlier item's allocation."""

    of: Scratch
    offset: int
    """In bytes."""
    shape: Sequence[int]
    dtype: str


class Launch(NamedTuple):
    spec: Spec
    arguments: Sequence[int | float | Reference | list[int] | None]
    """None is a null pointer, and a list is passed as the address of its 64-bit items. The backend
    adds the stream."""


class Copy(NamedTuple):
    """aten's `target.copy_(source)`, such as into scratch with a better layout."""

    target: Reference
    source: Reference


class Zero(NamedTuple):
    """aten's `target.zero_()`."""

    target: Reference


class Plan(NamedTuple):
    kernel: str
    """The name that `explain` and `stats` give."""
    outputs: Sequence[Allocate | View | None]
    """One for each result: a new tensor, an argument that the op writes, or an absent one."""
    launches: Sequence[Launch | Copy | Zero]
    scratch: Sequence[Allocate | Part] = ()
    in_place: bool = False
    """An output may be the very same elements as an input, as in `x.op_()` and `out=x`."""
    read_only: bool = False
    """This call does not write the arguments in `Op.writes`."""


class Body(NamedTuple):
    """A plan's answer if Python computes the call, as a `torch.autograd.Function` does."""

    kernel: str
    function: Callable[..., Any]
    """It gets the call's own arguments, with defaults filled in."""


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * greatest(shape[dim + 1], 1)
    return tuple(strides)
