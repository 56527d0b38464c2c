"""What to compute, apart from how memory is walked. Importing this package imports the DSL."""

from native_cutedsl.guard import handlers_kept

with handlers_kept():
    from native_ops_reductions.traits.counts import AllOps, AnyOps, CountNonzeroOps
    from native_ops_reductions.traits.extrema import (
        AbsMaxOps,
        AbsMinOps,
        AMaxOps,
        AMinMaxOps,
        AMinOps,
        ArgMaxOps,
        ArgMinOps,
        MaxDimOps,
        MinDimOps,
    )
    from native_ops_reductions.traits.moments import VarMeanOps, WelfordOps
    from native_ops_reductions.traits.protocol import Trait
    from native_ops_reductions.traits.sums import (
        LogSumExpOps,
        MeanOps,
        NanSumOps,
        NormOps,
        ProdOps,
        SumOps,
    )

__all__ = [
    "AMaxOps",
    "AMinMaxOps",
    "AMinOps",
    "AbsMaxOps",
    "AbsMinOps",
    "AllOps",
    "AnyOps",
    "ArgMaxOps",
    "ArgMinOps",
    "CountNonzeroOps",
    "LogSumExpOps",
    "MaxDimOps",
    "MeanOps",
    "MinDimOps",
    "NanSumOps",
    "NormOps",
    "ProdOps",
    "SumOps",
    "Trait",
    "VarMeanOps",
    "WelfordOps",
]
