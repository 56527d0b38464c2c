"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

_NUMBERS = "float32", "bfloat16", "float16", "uint8", "int8", "int16", "int32", "int64"
_MEDIAN = "default", "dim_values"
# With a tensor `q`, aten lays an `out=` tensor out differently from a new one. It sorts with ours.
_QUANTILE = "default", "scalar", "scalar_out"

# An op's plan, overloads and dtypes, and a call for `native-ops warm`. The other overloads call
# these, and so also reach another library's override of them.
_OPS = {
    "sort": ("sort:sort", ("stable", "values_stable"), (*_NUMBERS, "bool"), "x.sort()"),
    "kthvalue": ("select:kthvalue", ("values",), _NUMBERS, "x.kthvalue(2)"),
    "median": ("select:median", _MEDIAN, _NUMBERS, "x.median(-1)"),
    "nanmedian": ("select:median", _MEDIAN, _NUMBERS, "x.nanmedian(-1)"),
    "quantile": ("select:quantile", _QUANTILE, ("float32",), "x.float().quantile(0.5, -1)"),
    "nanquantile": ("select:quantile", _QUANTILE, ("float32",), "x.float().nanquantile(0.5, -1)"),
}
_SORTING = "torch.argsort", "torch.msort", "sorting", "native-ops-sort"
_SELECTION = "select", "selection", "native-ops-sort"
_SHAPES = (4096, 8), (4096, 128), (4096, 1024), (1, 2048), (1, 151936), (64, 151936)

OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_sort.plan.{plan}"},
        overloads=overloads,
        dtypes=dtypes,
        smallest=1 << 10,  # on less, a compile would cost more than the calls could ever save
        copies_from=1 << 18,  # on less, aten is done before the host has launched two copies
        check=f"native_ops_sort.check:{name}",
        warm=[(shape, call) for shape in _SHAPES],
        variants={"cutedsl": "native_ops_sort.variants:variants"},
        composite="quantile" in name,
        invariant=True,  # results are exact, but aten breaks ties in other ways
        aliases=_SORTING if name == "sort" else _SELECTION,
    )
    for name, (plan, overloads, dtypes, call) in _OPS.items()
]


def register() -> None:
    table.register(OPS)
