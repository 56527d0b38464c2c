"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

_FLOATS = "float32", "bfloat16", "float16", "float64"
_NUMBERS = *_FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64"

# An op's plan and overloads. `cummax(x)` calls its `out=` form.
_OPS = {
    "cumsum": ("accumulate", ("default", "out")),
    "cumsum_": ("accumulate", ("default",)),
    "cumprod": ("accumulate", ("default", "out")),
    "cumprod_": ("accumulate", ("default",)),
    "logcumsumexp": ("keep_dtype", ("default", "out")),
    "cummax": ("keep_dtype", ("out",)),
    "cummin": ("keep_dtype", ("out",)),
}

# `native-ops warm` covers the workloads, and these: probabilities, and masks that become positions.
_SUMS = [
    (shape, f"x{cast}.cumsum(1)")
    for shape in ((64, 2048), (64, 2047), (1, 151936), (1, 50257))
    for cast in ("", ".long()", ".int()", ".bool()")
]

OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_scan.plan:{plan}"},
        overloads=overloads,
        dtypes=_FLOATS if name == "logcumsumexp" else _NUMBERS,
        smallest=1 << 10,  # on less, a compile would cost more than the calls could ever save
        copies_from=1 << 18,  # aten copies too, but on less it is done before we have launched
        check=f"native_ops_scan.check:{name.rstrip('_')}",
        warm=_SUMS if name == "cumsum" else (),
        variants={"cutedsl": "native_ops_scan.variants:variants"},
        invariant=True,  # as it stands: a place in its row fixes the order of its operations
        needs_gate=True,
        keeps={"cutedsl": "native_ops_scan.worth:keeps"},
        aliases=("scan", "scans", "native-ops-scan"),
    )
    for name, (plan, overloads) in _OPS.items()
]


def register() -> None:
    table.register(OPS)
