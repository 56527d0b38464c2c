"""Ops whose kernels would differ only in their last step, or only in name, share one kernel."""

from __future__ import annotations

from typing import NamedTuple

from native_core.kit.dtypes import FLOATS
from native_ops_reductions.plan.recipes import integer_for
from native_ops_reductions.spec import Recipe

# Dtypes whose zeros have the same bits, so that one kernel can count the nonzeros of both.
_ZERO_WHERE = {"bool": "uint8", "int8": "uint8", "float16": "bfloat16"}
_WITH_VALUES = {"ArgMaxOps": "MaxDimOps", "ArgMinOps": "MinDimOps"}


class SharedKernel(NamedTuple):
    """How a call uses a kernel that may serve other ops too."""

    recipe: Recipe
    """The kernel's recipe, which may differ from the op's."""
    wanted: tuple[int, ...]
    """Which of the kernel's results are the op's. The others are not written."""
    flag: bool = False
    """For a trait of `traits.flagged`: which of its two ops this is."""

    @staticmethod
    def unshared(recipe: Recipe) -> SharedKernel:
        return SharedKernel(recipe, tuple(range(len(recipe.results))))


def share(recipe: Recipe, count: int) -> SharedKernel:
    """The kernel that serves an op's `recipe`, on `count` elements per output."""
    trait, source, options = recipe.trait, recipe.source, dict(recipe.options)
    if trait in ("SumOps", "MeanOps") and recipe.acc in FLOATS and not options:
        return SharedKernel(recipe._replace(trait="SumOrMean"), (0,), trait == "MeanOps")
    if trait in ("WelfordOps", "VarMeanOps"):
        both = recipe._replace(trait="VarOrStd", results=(source, source), options=())
        return SharedKernel(both, SharedKernel.unshared(recipe).wanted, options["take_sqrt"])
    if options.get("p") in (3, 4):
        return SharedKernel(recipe._replace(trait="Norm3Or4", options=()), (0,), options["p"] == 4)
    if trait in _WITH_VALUES:
        return SharedKernel(
            recipe._replace(trait=_WITH_VALUES[trait], results=(source, "int64")), (1,)
        )
    if trait in ("AMinOps", "AMaxOps") and source not in FLOATS:
        both = recipe._replace(trait="AMinMaxOps", results=(source, source), fields=2)
        return SharedKernel(both, (int(trait == "AMaxOps"),))
    is_count = trait == "CountNonzeroOps" and recipe.results == ("int64",)
    if is_count or trait in ("AnyOps", "AllOps"):
        source = _ZERO_WHERE.get(source, source)
        both = Recipe("AnyOrAll", source, integer_for(count), ("int64", "bool"))
        return SharedKernel(both, (0 if is_count else 1,), trait == "AllOps")
    return SharedKernel.unshared(recipe)
