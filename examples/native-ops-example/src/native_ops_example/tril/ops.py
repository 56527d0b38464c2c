"""The table. Torch loads this module as it starts, so it imports nothing else."""

from native_core.kit import table
from native_core.kit.table import Op

PLAN = {"cutedsl": "native_ops_example.tril.plan:tril"}
DTYPES = "float32", "int32"

OPS = [
    Op("tril", PLAN, overloads=("default", "out"), dtypes=DTYPES, smallest=1 << 20),
    Op("tril_", PLAN, dtypes=DTYPES, smallest=1 << 20),
]


def register() -> None:
    table.register(OPS)
