"""Whether to take a call, and what to launch for it."""

from dataclasses import dataclass
from typing import Any

from native_core.kit.integers import greatest, least
from native_core.kit.plan import (
    Allocate,
    Context,
    Decline,
    Launch,
    Output,
    Plan,
    View,
    contiguous_strides,
)


@dataclass(frozen=True)
class TrilSpec:
    """What is compiled in. Sizes are not, so one kernel serves every shape."""

    threads: int = 256

    def build(self) -> Any:
        from native_ops_example.tril.kernel import Tril  # which imports the DSL

        return Tril(self.threads)


def tril(at: Context, x: View, diagonal: int) -> Plan | Decline:
    if len(x.shape) < 2 or not 0 < x.numel < 2**30:
        return Decline("not a matrix, or empty, or too large for 32-bit indices")
    rows, columns = x.shape[-2:]
    if x.strides != contiguous_strides(x.shape) or columns % 4 or x.align < 16:
        return Decline("the rows are not whole 16-byte vectors")
    diagonal = least(greatest(diagonal, -rows), columns)
    launch = Launch(TrilSpec(), [x, Output(0), x.numel // 4, rows, columns // 4, diagonal])
    return Plan("vectors", [Allocate(x.shape, x.dtype)], [launch], in_place=True)
