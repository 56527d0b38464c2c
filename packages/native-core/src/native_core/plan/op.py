"""All that the kit is told about an op."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Op(NamedTuple):
    """Functions are named as "module:function", and imported when a call first needs them."""

    name: str
    plan: Mapping[str, str]
    """For each backend."""
    overloads: Sequence[str] = ("default",)
    """Those that the plan serves. The kit knows the `out=` forms among them by their schemas."""
    dtypes: Collection[str] | None = None
    """Of the first tensor. Others are declined."""
    smallest: int = 0
    """A call whose first argument has fewer elements would not gain. It is declined at once."""
    copies_from: int | None = None
    """From this many elements of the first tensor or of a result, a call gains even if that must be
    copied to an `out=` tensor that the kernels cannot write: a strided one, or one that overlaps an
    input. None means never, which leaves such a call, and any error about it, to aten."""
    supersedes: bool = False
    """Torch's own override of this op only aims at speed, and we take its calls too."""
    check: str | None = None
    """For NATIVE_OPS_CHECK, as in `register_planned_override`."""
    warm: Sequence[tuple[Sequence[int], str]] = ()
    """Shapes of `x`, each with a call on it, that `native-ops warm` covers beside the workloads."""
    library: str = "aten"
    variants: Mapping[str, str] | None = None
    """For each backend, a function from a `Context` to every spec that the plan can choose on any
    GPU of that architecture. Those are prebuilt, and `native-ops warm --all` compiles them."""
    composite: bool = False
    """The op has no kernel, only an implicit composite of other ops, as `quantile` has. That keeps
    the calls that need a derivative or are traced."""
    screens_below: int = 0
    """For an op that every program calls all the time, on up to three tensors or on a list. The
    gate itself declines a result of fewer elements, and what `gate/screen.h` lists, and `explain`
    hears of none of those."""
    screens_downcasts: bool = False
    """It also declines a half-precision first tensor beside a float32 one of its dense layout."""
    invariant: bool = False
    """The batch-invariant mode covers it: the plan honours `Context.invariant`."""
    takes_numbers: bool = False
    """With `screens_below`: the plan also gets a tensor that is not dense, beside a Python float or
    int in the second tensor's place."""
    follows_from: int = 0
    """With `screens_below`: soon after a call has passed, so do smaller ones, from this many
    elements. Our code is then in the CPU's caches, and aten's for such calls may not be."""
    aliases: Sequence[str] = ()
    """More names that switch it: public functions that reach it, written in full, such as
    "torch.linalg.norm", and its family, as a bare word. `add_` goes by "torch.add" without one."""
    needs_gate: bool = False
    """On a typical call it gains less than the Python router costs. A process that starts without
    the gate leaves it to aten, unless results must be repeatable or batch-invariant."""
    writes: Collection[str] = ()
    """The names of arguments that the op writes, though its schema does not say so."""
    has_body: bool = False
    """With `composite`: the plan also gets the calls that need a gradient or run under autocast. It
    answers those with a `Body`, or declines."""
    keeps: Mapping[str, str] = {}
    """For each backend, a function with the plan's arguments. It says whether the call is quicker
    on our kernel than fused by Inductor, so that our compile backend keeps it whole."""
    long_lists: bool = False
    """Its lists may hold hundreds of tensors, as an optimiser's do: see `plan/lists.py`."""

    @property
    def is_only_for_gate(self) -> bool:
        """Python would cost it more than it gains, so it is installed only with the gate. Exported
        programs keep it as it is."""
        return bool(self.screens_below or self.long_lists)

    @property
    def symbols(self) -> list[str]:
        return [f"{self.name}.{overload}".removesuffix(".default") for overload in self.overloads]
