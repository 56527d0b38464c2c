"""Which trait and which number types give each op aten's result."""

from __future__ import annotations

import math

from native_core.kit.dtypes import FLOATS, ITEMSIZE, widened
from native_core.plugin import Decline
from native_ops_reductions.spec import Recipe

MOMENTS = ("var", "std", "var_mean", "std_mean")

_EXTREMA = {"amax": "AMaxOps", "max": "AMaxOps", "amin": "AMinOps", "min": "AMinOps"}
_INDEXED = {
    "argmax": "ArgMaxOps",
    "argmin": "ArgMinOps",
    "max.dim": "MaxDimOps",
    "min.dim": "MinDimOps",
}
_SUMS = {"sum": "SumOps", "nansum": "NanSumOps", "mean": "MeanOps", "prod": "ProdOps"}
_LOGICAL = {"any": "AnyOps", "all": "AllOps"}
_ON_BOOL = {"amax": "any", "max": "any", "amin": "all", "min": "all"}


def integer_for(largest: int) -> str:
    return "int32" if largest < 2**31 else "int64"


def choose_recipe(
    op: str, source: str, dtype: str | None, number: float, count: int, outputs: int
) -> Recipe | Decline:
    """`dtype` is the op's argument of that name, and `number` its correction or order."""
    for given in (source, dtype or source):
        if given not in ITEMSIZE:
            return Decline(f"{given} is not supported")
    if source == "bool":
        op = _ON_BOOL.get(op, op)

    if op in _LOGICAL:
        return Recipe(_LOGICAL[op], source, "int32", ("uint8" if source == "uint8" else "bool",))
    if op == "count_nonzero":
        return Recipe("CountNonzeroOps", source, integer_for(count), ("int64",))
    if op in _EXTREMA:
        return Recipe(_EXTREMA[op], source, widened(source), (source,))
    if op == "aminmax":
        return Recipe("AMinMaxOps", source, widened(source), (source, source), fields=2)
    if op in _INDEXED:
        return _indexed(op, source, count)

    result = dtype or (source if source in FLOATS else "int64")
    if result not in FLOATS:
        return _integer_sum(op, source, result, count)
    acc = widened(result)
    if op == "logsumexp":  # the logarithm hides drift
        return Recipe("LogSumExpOps", source, acc, (result,), _cast(source, result), fields=2)
    if op in MOMENTS:
        return _moments(op, source, acc, number, count)
    compensated = result == "float32" and needs_margin(count, outputs)
    if op == "linalg_vector_norm":
        return _norm(source, compensated, result, number, count)
    if op == "nansum" and source not in FLOATS:
        op = "sum"
    cast = _cast(source, result)
    if (
        compensated
        and op != "prod"
        and ITEMSIZE[source] <= 2
        and not needs_margin(count, outputs, 4096)
    ):
        # Narrow elements leave float32 bits to spare, and compensating them would cost time.
        options = (("scale", 2.0**-16),) * (op == "mean" and source == "bfloat16")
        return Recipe(_SUMS[op], source, acc, (result,), cast, options)
    return Recipe(_SUMS[op], source, acc, (result,), cast, compensated=compensated)


def needs_margin(count: int, outputs: int, short: int = 128) -> bool:
    """Whether plain float32 arithmetic could leave us with more than twice aten's error.

    Over many short reductions, the largest error of any sound order is about the same. Long ones
    drift, and on a few outputs aten can be exact by luck.
    """
    return count > short or outputs < 1024


def _cast(source: str, result: str) -> str | None:
    exact = source == result or (result == "float32" and widened(source) == "float32")
    return None if exact else result


def _indexed(op: str, source: str, count: int) -> Recipe | Decline:
    if source == "bool" and op.startswith("arg"):
        return Decline(f"aten has no {op} of bool")
    results = ("int64",) if op.startswith("arg") else (source, "int64")
    index = integer_for(count)
    return Recipe(_INDEXED[op], source, widened(source), results, idx=index, fields=2)


def _integer_sum(op: str, source: str, result: str, count: int) -> Recipe | Decline:
    if op not in ("sum", "nansum", "prod"):
        return Decline(f"aten's {op} needs a floating-point type")
    if source in FLOATS or result == "bool":
        return Decline(f"a cast from {source} to {result} is not supported")
    # Integers wrap, so narrowing the result equals narrowing each element, as aten does.
    if op == "prod":
        return Recipe("ProdOps", source, widened(result), (result,))
    if source == "bool":
        return Recipe("CountNonzeroOps", source, integer_for(count), (result,))
    may_wrap = count >= 2**31 >> 8 * ITEMSIZE[source]
    acc = "int64" if result == "int64" and may_wrap else "int32"
    return Recipe("SumOps", source, acc, (result,))


def _moments(op: str, source: str, acc: str, correction: float, count: int) -> Recipe | Decline:
    if not correction < count:
        return Decline("no degrees of freedom are left, and aten warns of it")
    trait, results = ("VarMeanOps", 2) if op.endswith("mean") else ("WelfordOps", 1)
    options = (("take_sqrt", op.startswith("std")),)
    recipe = Recipe(trait, source, acc, (source,) * results, None, options, "correction", fields=3)
    return recipe._replace(compensated=source == "float32")


def _norm(
    source: str, compensated: bool, result: str, order: float, count: int
) -> Recipe | Decline:
    if source not in FLOATS or (source != result and ITEMSIZE[source] >= ITEMSIZE[result]):
        return Decline(f"aten has no {result} norm of {source}")
    if order == 0:
        return Recipe("CountNonzeroOps", source, integer_for(count), (result,))
    if order in (math.inf, -math.inf):
        return Recipe("AbsMaxOps" if order > 0 else "AbsMinOps", source, widened(source), (result,))
    recipe = Recipe("NormOps", source, widened(result), (result,), _cast(source, result))
    recipe = recipe._replace(compensated=compensated)
    if order in (1, 2, 3, 4):
        return recipe._replace(options=(("p", int(order)),))
    return recipe._replace(parameter="p")
